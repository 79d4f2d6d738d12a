"""The paper's methods in dense float64 NumPy, written from the equations and independent of the library."""

import numpy as np

PENALTIES = (1e-5, 1e-3, 0.01, 0.04, 0.15, 0.5, 1.5, 5, 20, 100, 1e4)


def compute_squared_distances(points):
    points = np.asarray(points, np.float64)
    return np.stack([np.square(points - row).sum(1) for row in points])


def find_nearest(distances, k):
    distances = distances + np.diag(np.full(len(distances), np.inf))
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def compute_joint_distances(embeddings, attributes, alpha, beta):
    return alpha * compute_squared_distances(attributes) + beta * compute_squared_distances(embeddings)


def to_adjacency(neighbors):
    adjacency = np.zeros((len(neighbors), len(neighbors)))
    np.put_along_axis(adjacency, np.asarray(neighbors), 1, axis=1)
    return adjacency


def compute_objective(design, weights, attributes, neighbors, alpha, beta):
    joint = compute_joint_distances(design[:, :-1], attributes, alpha, beta)
    return np.square(design @ weights - attributes).sum() + (to_adjacency(neighbors) * joint).sum() / 2


def fit_ridge(design, targets):
    """Chooses the penalty by explicit leave-one-out refits."""
    scale = design[:, :-1].var(0).mean() * len(design)

    def fit_weights(x, y, penalty):
        return np.linalg.solve(x.T @ x + np.diag([penalty * scale] * (x.shape[1] - 1) + [0]), x.T @ y)

    def compute_error(penalty):
        fits = (
            fit_weights(np.delete(design, i, 0), np.delete(targets, i, 0), penalty)
            for i in range(len(design))
        )
        return sum(np.square(design[i] @ weights - targets[i]).sum() for i, weights in enumerate(fits))

    return fit_weights(design, targets, min(PENALTIES, key=compute_error))


def solve_dense(
    embeddings,
    observed,
    known_mask,
    method,
    *,
    iterations,
    alpha=1.0,
    beta=1.0,
    k=5,
    candidates=100,
    learning_rate=None,
):
    """Returns F, S and the objective's history. With a `learning_rate`, it runs plain gradient descent."""
    design = np.column_stack([embeddings, np.ones(len(embeddings))]).astype(np.float64)
    weights = fit_ridge(design[known_mask], observed[known_mask])
    attributes = np.where(known_mask[:, None], observed, design @ weights)
    if method == "inductive":
        return attributes, None, [np.square(design @ weights - attributes).sum()]
    distances = compute_squared_distances(embeddings)
    neighbors = find_nearest(distances, k)
    exclusions = (
        np.where(to_adjacency(find_nearest(distances, candidates)), 0, np.inf) if method == "light" else 0
    )
    history = [compute_objective(design, weights, attributes, neighbors, alpha, beta)]
    for _ in range(iterations):
        if learning_rate:
            weights = weights - learning_rate * 2 * design.T @ (design @ weights - attributes)
        else:
            weights = np.linalg.lstsq(design, attributes)[0]
        adjacency = (to_adjacency(neighbors) + to_adjacency(neighbors).T) / 2
        degrees = adjacency.sum(1, keepdims=True)
        laplacian = degrees * attributes - adjacency @ attributes
        gradient = 2 * (attributes - design @ weights) + 2 * alpha * laplacian
        step_size = learning_rate or 0.5 / (1 + alpha * degrees)
        attributes = np.where(known_mask[:, None], observed, attributes - step_size * gradient)
        if method != "fixed":
            neighbors = find_nearest(
                alpha * compute_squared_distances(attributes) + beta * distances + exclusions, k
            )
        history.append(compute_objective(design, weights, attributes, neighbors, alpha, beta))
    return attributes, neighbors, history
