import torch

from milepost.checkpoint.save.step_watch import glimpse


def test_a_glimpse_is_a_copy_of_the_first_bytes_as_they_are_now():
    tensor = torch.arange(100, dtype=torch.uint8)
    before = glimpse(tensor)
    tensor.data += 1
    assert (before, glimpse(tensor)) == (bytes(range(64)), bytes(range(1, 65)))


def test_a_glimpse_reads_no_byte_that_is_not_the_tensors():
    tensor = torch.arange(100, dtype=torch.uint8)
    views = tensor, tensor[:3], tensor[::2], tensor[:0]
    assert [len(glimpse(view)) for view in views] == [64, 3, 1, 0]
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    unreadable = freed, torch.ones(3, device="meta"), torch.ones(3).to_sparse()
    assert [glimpse(other) for other in unreadable] == [b"", b"", b""]
