import dataclasses
import functools
import itertools

import chex
import jax
import numpy as np
import optax
import pytest

import points_jax as pj
from points_jax.paper import graph, objective
from points_jax.runtime.device_spec import DeviceSpec
from tests import cases, reference

NODE_COUNT, ITERATIONS = 150, 6
CONFIG = pj.Config(alpha=2.0, beta=0.5, tolerance=0.0, iterations=ITERATIONS, candidates=20, method="points")
KNOWN_MASK = cases.make_alternating_mask(NODE_COUNT)


@pytest.fixture(autouse=True)
def forbid_implicit_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def make_problem(seed=0, known_mask=KNOWN_MASK):
    embeddings, attributes, _ = cases.make_clustered_data(seed, len(known_mask))
    embeddings, attributes = (np.float32(x - x.mean(0)) for x in (embeddings / 2, attributes))
    return pj.Problem(embeddings, cases.mask_rows(attributes, known_mask), known_mask[:, None])


def solve_reference(problem, config, **options):
    settings = {name: getattr(config, name) for name in ("iterations", "alpha", "beta", "candidates")}
    return reference.solve_dense(
        problem.embeddings, problem.attributes, KNOWN_MASK, config.method, **settings, **options
    )


@pytest.mark.parametrize("method", ["inductive", "fixed", "points", "light"])
@pytest.mark.parametrize("seed", range(3))
def test_each_method_matches_the_dense_reference(method, seed):
    problem, config = make_problem(seed), dataclasses.replace(CONFIG, method=method)
    solution, (attributes, neighbors, history) = pj.solve(problem, config), solve_reference(problem, config)
    np.testing.assert_allclose(solution.state.attributes, attributes, atol=2e-4)
    np.testing.assert_allclose(solution.history[: len(history)], history, rtol=1e-4)
    if neighbors is not None:
        np.testing.assert_array_equal(solution.state.neighbors, neighbors)


@pytest.mark.parametrize("method", ["points", "light"])
def test_accelerator_tuning_gives_the_same_solution(method):
    problem, config = make_problem(), dataclasses.replace(CONFIG, method=method)
    expected, actual = (pj.solve(problem, config, spec=DeviceSpec(platform)) for platform in ("cpu", "gpu"))
    np.testing.assert_array_equal(actual.state.neighbors, expected.state.neighbors)
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-5)


@pytest.mark.parametrize("valid", [None, np.arange(NODE_COUNT) < 120, np.arange(NODE_COUNT) % 7 > 0])
def test_host_candidates_match_compiled_candidates(valid):
    problem = dataclasses.replace(make_problem(), valid=valid)
    config = dataclasses.replace(CONFIG, distance="cosine")
    assert graph.find_candidates_on_host(problem, config, DeviceSpec("cpu")) is not None
    on_host, compiled = (init(problem, config).candidates for init in (pj.init, jax.jit(pj.init)))
    node_mask = np.asarray(problem.node_mask)[:, 0]
    # NumPy and XLA sum in different orders, so neighbors may swap if their distances tie within rounding.
    distances = reference.compute_squared_distances(objective.prepare_embeddings(problem, config))[node_mask]
    actual, expected = (np.asarray(candidates.indices)[node_mask] for candidates in (on_host, compiled))
    np.testing.assert_array_equal(np.sort(actual), np.sort(expected))
    np.testing.assert_allclose(
        *(np.take_along_axis(distances, x, 1) for x in (actual, expected)), rtol=4 * np.finfo(np.float32).eps
    )
    np.testing.assert_allclose(on_host.distances[node_mask], compiled.distances[node_mask], rtol=1e-4)


def test_sgd_reproduces_algorithm_1():
    problem, config = make_problem(), dataclasses.replace(CONFIG, optimizer=optax.sgd(1e-3))
    solution = pj.solve(problem, config)
    attributes, _, history = solve_reference(problem, config, learning_rate=1e-3)
    np.testing.assert_allclose(solution.state.attributes, attributes, atol=2e-4)
    np.testing.assert_allclose(solution.history, history, rtol=1e-4)


def test_analytic_gradients_match_autodiff():
    problem = make_problem()
    state = pj.init(problem, CONFIG)
    state = dataclasses.replace(state, weights=state.weights * 0.5, intercept=state.intercept + 1)

    def compute_objective(weights, intercept, attributes):
        changed = dataclasses.replace(state, weights=weights, intercept=intercept, attributes=attributes)
        return pj.objective(problem, changed, CONFIG)

    @jax.jit
    def compute_gradients():
        return (
            *objective.compute_weight_gradient(
                problem.embeddings, objective.compute_residuals(problem, state, CONFIG)
            ),
            objective.compute_attribute_gradient(problem, state, CONFIG, DeviceSpec.from_mesh())[0],
        )

    autodiff = jax.jit(jax.grad(compute_objective, (0, 1, 2)))(
        state.weights, state.intercept, state.attributes
    )
    for actual, expected in zip(compute_gradients(), autodiff, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", ["fixed", "points", "light"])
@pytest.mark.parametrize("seed", range(6))
def test_objective_decreases_monotonically(method, seed):
    alpha, beta = map(float, 10 ** np.random.default_rng(seed).uniform(-2, 2, 2))
    config = dataclasses.replace(CONFIG, method=method, alpha=alpha, beta=beta)
    history = np.asarray(pj.solve(make_problem(seed), config).history)
    assert (np.diff(history) <= 1e-6 * history[0]).all()
    assert history[-1] < history[0]


def test_graph_is_optimal_among_all_neighbor_sets():
    problem = jax.tree.map(lambda x: x[:9], make_problem())
    state = pj.solve(problem, dataclasses.replace(CONFIG, neighbors=2)).state
    distances = reference.compute_joint_distances(
        problem.embeddings, state.attributes, CONFIG.alpha, CONFIG.beta
    )
    for node, neighbors in enumerate(np.asarray(state.neighbors)):
        subsets = itertools.combinations(set(range(9)) - {node}, 2)
        assert distances[node, neighbors].sum() == min(
            distances[node, list(subset)].sum() for subset in subsets
        )


@pytest.mark.optimized
@pytest.mark.parametrize("beta", [0.0, 0.02, 1.0, 50.0])
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_pruned_update_matches_a_full_search(has_duplicates, beta):
    node_count = 600  # many times the candidate count
    known_mask = cases.make_alternating_mask(node_count)
    problem = make_problem(1, known_mask)
    if has_duplicates:  # many rows are equal in both blocks, and more in one
        sources = np.random.default_rng(0).integers(8, size=node_count) * 2
        copied_mask = (np.arange(node_count) % 3 > 0)[:, None]
        embeddings = np.where(copied_mask, problem.embeddings[sources], problem.embeddings)
        problem = pj.Problem(
            embeddings, cases.mask_rows(problem.attributes[sources].round(), known_mask), problem.observed
        )
    config = dataclasses.replace(CONFIG, beta=beta, iterations=12)
    for tolerance in (0.2, 0.05, 0.01, 0.002, 0.0):  # stops after different numbers of iterations
        state = pj.solve(problem, dataclasses.replace(config, tolerance=tolerance)).state
        distances = reference.compute_joint_distances(
            problem.embeddings, state.attributes, config.alpha, beta
        )
        actual, expected = np.asarray(state.neighbors), reference.find_nearest(distances, 5)
        np.testing.assert_allclose(
            *(np.take_along_axis(distances, x, 1) for x in (actual, expected)), rtol=1e-5
        )
        # Distances that float32 cannot distinguish may swap, but identical rows are ordered by index.
        equal_mask = (
            reference.compute_squared_distances(np.hstack([problem.embeddings, state.attributes])) == 0
        )
        for node, neighbors in enumerate(actual):
            for rank, neighbor in enumerate(neighbors):
                assert set(np.flatnonzero(equal_mask[neighbor, :neighbor])) <= {node, *neighbors[:rank]}


def test_solve_equals_repeated_steps():
    problem = make_problem()
    state = pj.init(problem, CONFIG)
    for _ in range(ITERATIONS):
        state = pj.step(problem, state, CONFIG)
    solution = pj.solve(problem, CONFIG)
    np.testing.assert_array_equal(solution.state.neighbors, state.neighbors)
    np.testing.assert_allclose(solution.state.attributes, state.attributes, atol=1e-5)
    np.testing.assert_allclose(solution.history[-1], jax.jit(pj.objective)(problem, state, CONFIG), rtol=1e-5)


def test_light_with_all_candidates_equals_points():
    config = dataclasses.replace(CONFIG, beta=0.01)
    light = pj.solve(make_problem(), dataclasses.replace(config, method="light", candidates=NODE_COUNT)).state
    points = pj.solve(make_problem(), config).state
    np.testing.assert_array_equal(light.neighbors, points.neighbors)
    np.testing.assert_allclose(light.attributes, points.attributes, atol=1e-5)


@pytest.mark.parametrize("method", ["inductive", "fixed", "points", "light"])
def test_results_are_equivariant_to_row_permutation(method):
    order, config = (
        np.random.default_rng(0).permutation(NODE_COUNT),
        dataclasses.replace(CONFIG, method=method),
    )
    permuted = pj.solve(jax.tree.map(lambda x: x[order], make_problem()), config).state
    expected = np.asarray(pj.solve(make_problem(), config).state.attributes)[order]
    np.testing.assert_allclose(permuted.attributes, expected, atol=1e-4)


def test_solver_stops_at_convergence():
    solution = pj.solve(make_problem(), dataclasses.replace(CONFIG, tolerance=0.05))
    history, iteration_count = np.asarray(solution.history), int(solution.iterations)
    assert solution.status == pj.Status.CONVERGED
    assert 1 < iteration_count < ITERATIONS
    np.testing.assert_array_equal(history[iteration_count:], history[iteration_count])


def test_zero_tolerance_runs_out_of_iterations():
    assert pj.solve(make_problem(), CONFIG).status == pj.Status.OUT_OF_ITERATIONS


def test_solve_vmaps_over_alphas_and_masks():
    embeddings, attributes, _ = cases.make_clustered_data(0, NODE_COUNT)
    alphas, masks = np.float32([0.1, 3.0]), np.stack([KNOWN_MASK, np.arange(NODE_COUNT) % 3 == 0])[:, :, None]

    def complete_attributes(alpha, mask):
        problem = pj.Problem(np.float32(embeddings), np.float32(attributes), mask)
        return pj.solve(problem, dataclasses.replace(CONFIG, alpha=alpha)).state.attributes

    batched = jax.jit(jax.vmap(complete_attributes))(alphas, masks)
    for actual, alpha, mask in zip(batched, alphas, masks, strict=True):
        np.testing.assert_allclose(actual, complete_attributes(float(alpha), mask), atol=1e-4)


def test_cell_mask_and_padding_do_not_change_the_solution():
    problem = make_problem()
    padded = jax.tree.map(
        lambda x: np.concatenate([x, np.full_like(x[:10], 1 if x.dtype == bool else np.nan)]), problem
    )
    valid_mask = np.arange(NODE_COUNT + 10) < NODE_COUNT
    padded = dataclasses.replace(padded, observed=padded.observed.repeat(4, 1), valid=valid_mask)
    actual, expected = pj.solve(padded, CONFIG), pj.solve(problem, CONFIG)
    np.testing.assert_allclose(actual.state.attributes[:NODE_COUNT], expected.state.attributes, atol=1e-4)
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-5)


@pytest.mark.parametrize(
    ("platform", "tuning", "node_count"),
    [("cuda", "gpu", 40_000), ("cuda", "gpu", 400_000), ("tpu", "tpu", 40_000)],
)
def test_solver_lowers_for_accelerators(platform, tuning, node_count):
    shapes = [((node_count, 64), np.float32), ((node_count, 32), np.float32), ((node_count, 1), bool)]
    problem = pj.Problem(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    solve = jax.jit(lambda problem: pj.solve(problem, CONFIG, spec=DeviceSpec(tuning)).state.attributes)
    module = jax.export.export(solve, platforms=[platform])(problem).mlir_module()
    assert {"gpu": "xf16>", "tpu": "xbf16>"}[tuning] in module
    assert "callback" not in module
    assert f"{node_count}x{node_count}" not in module


def test_changing_alpha_does_not_retrace():
    chex.clear_trace_counter()
    problem = make_problem()
    state = pj.init(problem, CONFIG)
    compute_objective = jax.jit(
        chex.assert_max_traces(lambda config: pj.objective(problem, state, config), 1)
    )
    values = [float(compute_objective(dataclasses.replace(CONFIG, alpha=alpha))) for alpha in (1.0, 2.0, 3.0)]
    assert values[2] - values[1] == pytest.approx(values[1] - values[0], rel=1e-3)


def test_malformed_problem_is_rejected():
    with pytest.raises(ValueError, match="A Problem takes"):
        pj.solve(dataclasses.replace(make_problem(), observed=KNOWN_MASK), CONFIG)


@pytest.mark.parametrize("function", [pj.init, pj.solve, functools.partial(pj.step, state=None)])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", -1.0),
        ("alpha", np.ones(2)),
        ("beta", np.nan),
        ("beta", "1"),
        ("tolerance", np.inf),
        ("neighbors", 0),
        ("candidates", 2.5),
        ("iterations", -1),
        ("method", "heavy"),
        ("distance", "manhattan"),
    ],
)
def test_invalid_setting_is_rejected_by_name(function, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        function(make_problem(), config=dataclasses.replace(CONFIG, **{name: value}))
