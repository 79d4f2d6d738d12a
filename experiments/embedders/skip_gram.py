"""Skip-gram with negative sampling (Mikolov et al., 2013), shared by LINE, DeepWalk and node2vec."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

NEGATIVE_COUNT = 5
NOISE_EXPONENT = 0.75
LEARNING_RATE = 0.025
CHUNK_SHAPE = (256, 128)  # (steps, samples per step) of one compiled call
CHUNK_SIZE = math.prod(CHUNK_SHAPE)
PADDING_INDEX = -1

type ChunkSampler = Callable[[int], tuple[np.ndarray, np.ndarray]]


def train_embeddings(
    sample_chunk: ChunkSampler,
    sample_count: int,
    frequencies: np.ndarray,
    dimensions: int,
    rng: np.random.Generator,
    *,
    tie_weights: bool = False,
) -> np.ndarray:
    """Maximizes log σ(uᵢ·cⱼ) + Σₖ log σ(−uᵢ·cₖ) over input nodes i, their targets j and negatives k.

    The inputs of a sample share its target and its negatives. The expected gradient is that of independent
    pairs, but a step gathers and scatters far fewer rows, which is what takes the time on a CPU.

    Args:
      sample_chunk: maps a chunk's index to its inputs, (*CHUNK_SHAPE, input_count), and its targets,
        CHUNK_SHAPE. Inputs that equal `PADDING_INDEX` are ignored.
      sample_count: the number of samples, over which the learning rate decays linearly to 0.
      frequencies: (node_count,). Negatives are drawn in proportion to their power `NOISE_EXPONENT`.
      dimensions: the length of an embedding.
      rng: draws the initial embeddings and the negatives.
      tie_weights: whether a node's context vector c is its embedding u.

    Returns:
      The embeddings u, (node_count, dimensions) float32.
    """
    node_count = len(frequencies)
    noise = frequencies**NOISE_EXPONENT
    context_offset = 0 if tie_weights else node_count
    initial = rng.uniform(-0.5, 0.5, (node_count, dimensions)).astype(np.float32) / dimensions
    table = jnp.asarray(np.pad(initial, ((0, context_offset), (0, 0))))

    chunk_count = math.ceil(sample_count / CHUNK_SIZE)
    schedule = np.linspace(LEARNING_RATE, 0, chunk_count * CHUNK_SHAPE[0], dtype=np.float32)
    for chunk_index, learning_rates in enumerate(schedule.reshape(chunk_count, -1)):
        inputs, targets = sample_chunk(chunk_index)
        negatives = rng.choice(node_count, (*CHUNK_SHAPE, NEGATIVE_COUNT), p=noise / noise.sum())
        contexts = context_offset + np.dstack([targets, negatives])
        table = _run_sgd_steps(table, inputs, contexts, learning_rates)
    return np.asarray(table[:node_count])


def _compute_log_likelihood(inputs: jax.Array, contexts: jax.Array, input_mask: jax.Array) -> jax.Array:
    """Sums over the (batch, inputs, d) and (batch, 1 + negatives, d) vectors. Context 0 is the target."""
    logits = jnp.einsum("bid,bcd->bic", inputs, contexts, precision="highest")
    signs = np.float32([1] + [-1] * NEGATIVE_COUNT)
    return jax.nn.log_sigmoid(signs * logits).sum(where=input_mask[..., None])


@functools.partial(jax.jit, donate_argnums=0)
def _run_sgd_steps(
    table: jax.Array, inputs: jax.Array, contexts: jax.Array, learning_rates: jax.Array
) -> jax.Array:
    """Takes one step for each learning rate. `inputs` and `contexts` are row indices of `table`."""

    def update_table(table: jax.Array, batch: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        inputs, contexts, learning_rate = batch
        compute_gradients = jax.grad(_compute_log_likelihood, argnums=(0, 1))
        gradients = compute_gradients(table[inputs], table[contexts], inputs != PADDING_INDEX)
        table = table.at[inputs].add(learning_rate * gradients[0])
        return table.at[contexts].add(learning_rate * gradients[1]), None

    return jax.lax.scan(update_table, table, (inputs, contexts, learning_rates))[0]
