"""Communication between the workers of a run, outside the training step."""

import io

import numpy as np
import tensorflow as tf

from setfeat_tf.errors import UserError
from setfeat_tf.runtime.archive import Archive

_LENGTH_BYTES = 8


class Cluster:
    """The workers of a strategy. Only the chief accesses the run directory, so the others need not see it.

    Every worker must call the same methods in the same order.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.is_single_worker = not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        self.is_chief = self.is_single_worker or strategy.extended.should_checkpoint
        self._reduce_sum = tf.function(
            lambda value: strategy.reduce("SUM", strategy.run(lambda: value + 0), None), autograph=False
        )

    def reduce_any(self, value: bool) -> bool:
        """Returns whether `value` is true on any worker."""
        return value if self.is_single_worker else bool(self._reduce_sum(tf.constant(float(value))))

    def broadcast_from_chief(self, archive: Archive | None, kind: str) -> Archive | None:
        """Returns the chief's `archive`, which is of `kind`, on every worker."""
        if self.is_single_worker:
            return archive
        file = io.BytesIO()
        if self.is_chief and archive:
            archive.write(file)
        data = file.getvalue()
        message = len(data).to_bytes(_LENGTH_BYTES) + data + bytes(-len(data) % 4)
        # Collectives have no byte type. The gathered result starts with the chief's message.
        shards = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(np.frombuffer(message, np.int32))
        )
        gathered = self.strategy.gather(shards, 0).numpy().tobytes()
        length = int.from_bytes(gathered[:_LENGTH_BYTES])
        return Archive.load(io.BytesIO(gathered[_LENGTH_BYTES : _LENGTH_BYTES + length]), kind) if length else None

    def broadcast_json(self, value: dict) -> dict:
        """Returns the chief's JSON `value` on every worker."""
        archive = self.broadcast_from_chief(Archive("run", {"value": value}, {}), "run")
        assert archive is not None
        return archive.header["value"]

    def check_equal(self, values: dict[str, object]) -> None:
        """Raises `UserError` on every worker if any worker's JSON `values` differ from the chief's."""
        expected = self.broadcast_json(values)
        different_names = [name for name, value in values.items() if expected.get(name) != value]
        if self.reduce_any(bool(different_names)):
            raise UserError(f"The workers' settings or data differ: {', '.join(different_names) or 'see their logs'}")
