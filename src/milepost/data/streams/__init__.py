"""A Loader over an iterable dataset.

An epoch's samples are divided into *lanes*, each of which is read through a copy of the stream.
A rank's place is its lanes and its shuffle buffer, and any rank can take over any other's.
"""

from milepost.data.streams.batching import StreamBatches
from milepost.data.streams.kinds import is_stream
from milepost.data.streams.sharding import Place, Share, place_among

__all__ = ["Place", "Share", "StreamBatches", "is_stream", "place_among"]
