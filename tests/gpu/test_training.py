"""data_norm, the layers and the trainer, where generated cases do not reach."""

import numpy as np
import pytest
from on_ranks import on_ring

from shardcheck import training
from shardcheck.gpu.devices import get_device
from shardcheck.gpu.training import tape
from shardcheck.training import DataNorm, DataParallel, Dense, Embedding, Layer, Sequential

SUMMARY = np.array([[4.0], [2], [16]])


def test_an_empty_batch_weighs_nothing(world, device):
    def step(comm):
        on = get_device(device)
        x = on.from_host(np.array([[[1.0], [4]], np.empty((0, 1)), [[0.5]]][comm.rank]))
        settings = {"epsilon": 0, "decay": 0.5, "sync_stats": True}
        _, *results = training.data_norm_backward(x, x, on.from_host(SUMMARY), **settings)
        return [on.to_host(array).ravel().tolist() for array in results]

    # Two ranks have data: means of 2.5 and 0.5, and mean squares of 6.25 and 0 around 0.5.
    assert on_ring(step, 3, world) == [[[2, 3, 6.25], [4, 4, 14.25]]] * 3


def test_the_default_decay_is_a_float32_even_for_float64():
    nothing = np.empty((0, 1))
    kept = training.data_norm_backward(nothing, nothing, SUMMARY).summary
    assert kept.tolist() == (SUMMARY * (1 - 2.0**-23)).tolist()


def dense(rng, inputs, outputs, relu=True, dtype=np.float64):
    arrays = rng.standard_normal((outputs, inputs)), rng.standard_normal(outputs)
    return Dense(*(array.astype(dtype) for array in arrays), relu)


class Residual(Layer):
    """Uses one layer twice, and its input on two paths."""

    def __init__(self, rng):
        self.embed, self.mix = Embedding(rng.standard_normal((6, 2))), dense(rng, 4, 4)
        self.unused = dense(rng, 1, 1)

    def __call__(self, ids):
        x = self.embed(ids)
        return training.add(self.mix(self.mix(x)), x)


def test_another_network_s_gradients_match_finite_differences():
    ids, labels = np.array([[0, 5], [5, 5], [2, 0]]), np.eye(4)[[1, 3, 0]]

    def rank(comm):
        net = Residual(np.random.default_rng(0))
        trainer = DataParallel(net, learning_rate=0, gradients_mean=False)
        trainer.step(ids, labels)
        for name, array in trainer.parameters.items():
            for index in np.ndindex(array.shape):
                losses = []
                for step in (1e-6, -2e-6, 1e-6):
                    array[index] += step
                    losses.append(training.softmax_cross_entropy(net(ids), labels).data.sum())
                slope = comm.size * (losses[0] - losses[1]) / 2e-6
                assert trainer.velocities[name][index] == pytest.approx(slope, rel=1e-5, abs=1e-7)
        return list(trainer.parameters), trainer.gradients["embed.table"].indices.tolist()

    names = ["embed.table", "mix.weight", "mix.bias", "unused.weight", "unused.bias"]
    assert on_ring(rank, 2) == [(names, [[0, 2, 5]])] * 2


def test_a_long_network_needs_no_recursion():
    x = tape.Parameter(np.ones((1, 1)))
    y = Sequential(*[tape.relu] * 5000)(x)
    assert [term.item() for term in tape.gradients(y)[x]] == [1]


@pytest.mark.parametrize(
    ("bucket_bytes", "buckets"),
    [
        (2**25, [["layers.1.bias", "layers.1.weight"], ["layers.0.bias", "layers.0.weight"]]),
        (1000, [["layers.1.bias", "layers.1.weight"]]),
        (0, []),
    ],
)
def test_gradients_are_fused_by_size_and_dtype(bucket_bytes, buckets):
    def rank(comm):
        rng = np.random.default_rng(0)
        net = Sequential(dense(rng, 30, 4), dense(rng, 4, 2, dtype=np.float32))
        program = DataParallel(net, bucket_bytes=bucket_bytes).program
        return [step.inputs["X"] for step in program if step.type == "check_memory_continue"]

    assert on_ring(rank, 1) == [buckets]


def test_without_sync_stats_the_summaries_drift_apart():
    def rank(comm, sync_stats):
        norm = DataNorm(2, "float64", sync_stats=sync_stats)
        norm.summary[1] = comm.rank
        trainer = DataParallel(Sequential(norm, dense(np.random.default_rng(0), 2, 3)))
        trainer.step(np.full((4, 2), comm.rank + 1.0), np.eye(3)[[0] * 4])
        return norm.summary[1, 0]

    assert on_ring(lambda comm: rank(comm, False), 2) == [1, 2]
    assert on_ring(lambda comm: rank(comm, True), 2) == [3, 3]


def trainer_of(*layers, **settings):
    return DataParallel(Sequential(*layers, dense(np.random.default_rng(0), 2, 3)), **settings)


X, LABELS, TABLE = np.ones((1, 2)), np.ones((1, 3)), np.ones((4, 2))
BAD_CALLS = {
    "disagree on the shape of layers.0.table: rank 2 has (5, 2)": lambda odd: trainer_of(
        Embedding(np.ones((4 + odd, 2)))
    ),
    "disagree on parameters: rank 2": lambda odd: trainer_of(*[Embedding(TABLE.copy())] * odd),
    "disagree on gradients mean": lambda odd: trainer_of(gradients_mean=odd),
    "disagree on learning rate": lambda odd: trainer_of(learning_rate=1 + odd).step(X, LABELS),
    "momentum must be a number": lambda odd: trainer_of(momentum=np.nan if odd else 0),
    "ring 4 is not found": lambda odd: trainer_of(ring_id=4),
    "rank 2: ring 4 is not found": lambda odd: trainer_of(
        DataNorm(2, "float64", sync_stats=True, ring_id=4 * odd)
    ).step(X, LABELS),
    "rank 2: the loss cannot take": lambda odd: trainer_of().step(X, np.ones((1 + odd, 3))),
    "rank 2: an id is out of range": lambda odd: trainer_of(Embedding(TABLE.copy())).step(
        np.array([[4 * odd]]), LABELS
    ),
    "rank 2: loss must return a Value": lambda odd: trainer_of(
        loss=(lambda logits, labels: 3) if odd else training.softmax_cross_entropy
    ).step(X, LABELS),
    "holds Instructions, not AllReduceNode": lambda odd: training.execute(
        [training.AllReduceNode(["g"], training.resolve_ring(0))], {}
    ),
    "used once in a step": lambda odd: trainer_of(*[DataNorm(2, "float64")] * 2).step(X, LABELS),
}


def test_bad_input_is_one_error_on_every_rank(world):
    def attempt(comm):
        texts = []
        for call in BAD_CALLS.values():
            with pytest.raises(ValueError, match=r".") as caught:
                call(comm.rank == 2)
            texts.append(str(caught.value))
        return tuple(texts)

    (texts,) = set(on_ring(attempt, 3, world))
    assert [(c, t) for c, t in zip(BAD_CALLS, texts, strict=True) if c not in t] == []
