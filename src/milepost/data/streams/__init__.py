"""Gives a `Loader` its batches of a stream, which is a dataset without indices.

An epoch's samples are divided into *partitions*: a shard of the stream, and a rule for which of its
samples to keep. Each is read through a copy of the stream, and doesn't depend on the process that
reads it. A rank's position is its partitions and its shuffle buffer, so a resume can hand them to
other ranks.

- `sharding` has partitions and positions, and `dividing` chooses an epoch's first partitions.
- `reading` reads partitions, in workers or not, and finds their positions again.
- `batching` shuffles and collates the samples, and keeps the ranks in step.
- `kinds` and `datasets_library` know the libraries that streams come from.
- `identity` lets a rank read on in a share that the user had given to another rank.
- `packing` turns the shuffle buffer's samples into bytes that a checkpoint can hold.
"""

from milepost.data.streams.batching import StreamBatches
from milepost.data.streams.kinds import is_stream
from milepost.data.streams.sharding import Share, StreamPosition, position_on_rank

__all__ = ["Share", "StreamBatches", "StreamPosition", "is_stream", "position_on_rank"]
