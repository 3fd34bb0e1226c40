from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from safetensors.torch import load_file
from torch import nn

import milepost as mp
from milepost.checkpoint.comparison import compare
from milepost.checkpoint.format.tensor_file import DTYPES
from tests.checkpoint.disks import quick
from tests.checkpoint.support import assert_same, copy_of, file_of, network, raw, save


def random_tensor(name, shape, seed=0):
    size = DTYPES[name][0] * torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(2 if name == "bool" else 256, (size + 16,), generator=generator)
    return data.to(torch.uint8).view(getattr(torch, name))[: torch.Size(shape).numel()].view(shape)


texts = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from(
    ["__metadata__", "tensor", "dict", "a.b", "a/b", "0", "~"]
)
tensors = st.builds(
    lambda name, shape, seed, turn: turn(random_tensor(name, shape, seed)),
    st.sampled_from(sorted(DTYPES)),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(0, 9),
    st.sampled_from(
        [
            lambda tensor: tensor,
            lambda tensor: tensor.transpose(0, -1),
            lambda tensor: tensor[..., 1::2] if tensor.ndim else tensor,
            lambda tensor: tensor.expand(2, *tensor.shape),
        ]
    ),
)
arrays = numpy_st.arrays(
    numpy_st.scalar_dtypes() | numpy_st.byte_string_dtypes(),
    numpy_st.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3),
)
keys = texts | st.integers() | st.none() | st.binary(max_size=3) | st.tuples(st.integers(), texts)
leaves = st.one_of(
    tensors,
    arrays,
    arrays.map(lambda array: array.T[::-1] if array.ndim else array[()]),
    keys,
    st.booleans() | st.floats() | st.complex_numbers() | st.frozensets(keys, max_size=3),
)
nested = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).flatmap(
            lambda items: st.sampled_from([items, tuple(items), deque(items), items * 2])
        ),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(texts, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)
states = st.dictionaries(
    texts.filter(bool), st.dictionaries(keys, nested, max_size=4), min_size=1, max_size=3
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_arbitrary_states_come_back_the_same_by_every_way_of_reading(tmp_path):
    with mp.Checkpointer(quick(tmp_path)) as saver:

        @settings(max_examples=200)
        @given(states)
        def round_trip(state):
            checkpoint = saver.save(1, state).result()
            checkpoint.verify()
            loaded, empty = checkpoint.load(), {name: {} for name in state}
            assert_same(loaded, state)
            for template in (empty, loaded):
                checkpoint.restore(template)
                assert_same(template, state)
            assert compare(checkpoint, checkpoint) == []
            for file in checkpoint.manifest.files.values():
                load_file(checkpoint.path / file.name)

        round_trip()


def test_awkward_values_keep_their_types(tmp_path):
    values = {
        "numbers": [float("nan"), -0.0, float("-inf"), 2**53 + 1, -(7**900), 1j, True, 1, 1.0],
        "keys": {1: "int", "1": "str", (1, (2.5,)): "tuple", None: "none", 1 << 200: "big"},
        "text": ["é\n\0", "\ud83d\ude00", b"\xff", bytearray(b"a"), Path("a/b")],
        "collections": [(), {1, "a"}, range(1, 9, 2), Counter("aab"), defaultdict(list, a=[1])],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "numpy": [np.float32(0.1), np.array(["é"]), np.array([3], np.ulonglong), np.zeros(1)[::-1]],
        "flags": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
        "dtypes": [random_tensor(name, (3,)) for name in DTYPES],
        "parameters": [nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1), False)],
        "window": deque([1, 2], maxlen=2),
    }
    loaded = save(tmp_path, {"values": values}).load()["values"]
    assert_same(loaded, values)
    assert [parameter.requires_grad for parameter in loaded["parameters"]] == [True, False]
    assert (loaded["window"].maxlen, loaded["collections"][-1].default_factory) == (2, list)


def test_integers_too_long_to_print_are_stored(tmp_path):
    values, restored = {10**5000: [10**6000]}, {}
    save(tmp_path, {"values": values}).restore({"values": restored})
    assert (restored == values) is True


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
        model[1].weight = model[0].weight
        return model

    model, restored = tied(), tied()
    checkpoint = save(tmp_path, {"also": [model[0].weight.detach()], "model": model})
    assert checkpoint.nbytes < 2 * model[0].weight.nbytes
    loaded = checkpoint.load()
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"] is loaded["also"][0]
    checkpoint.restore({"model": restored})
    assert restored[0].weight is restored[1].weight
    assert torch.equal(restored[1].weight, model[0].weight)


def test_a_view_costs_its_own_bytes_and_restores_into_its_base(tmp_path):
    base, target = torch.arange(1e6), torch.zeros(6)
    checkpoint = save(tmp_path, {"views": [base[1:3], base[3:7:2]]})
    assert checkpoint.nbytes < 5000
    checkpoint.restore({"views": [target[:2], target[2::2]]})
    assert target.tolist() == [1, 2, 3, 0, 5, 0]


def test_the_stock_reader_opens_a_models_file_under_its_own_keys(tmp_path):
    model = network().to(torch.bfloat16)
    checkpoint = save(tmp_path, {"model": model})
    file = file_of(checkpoint, "model")
    assert file == tmp_path / f"ckpt-00000001/model.{checkpoint.save_id}.0.safetensors"
    assert {k: raw(v) for k, v in load_file(file).items()} == {
        k: raw(v) for k, v in copy_of(model).items()
    }


def in_itself():
    loop = []
    loop += [loop, loop]
    return loop


@pytest.mark.parametrize(
    "value",
    [
        object(),
        print,
        Fraction(1, 3),
        nn.ReLU,
        np.array([None]),
        np.zeros(1, [("x", "f4")]),
        np.ma.array([1]),
        torch.eye(2).to_sparse_csr(),
        torch.utils.data.DataLoader([1]),
        torch.empty(1, device="meta"),
        {torch.ones(1): 1},
        defaultdict(lambda: 1),
        in_itself(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_at_save_with_its_path(tmp_path, value):
    with mp.Checkpointer(tmp_path) as saver:
        with pytest.raises(mp.UsageError, match=r"^extras\.inner\.1[.0]* can't be saved"):
            saver.save(1, {"extras": {"inner": [0, value]}})
        assert mp.checkpoints(tmp_path) == []
        assert saver.save(1, {"extras": {}}).result().load() == {"extras": {}}


def test_a_save_never_prints_the_state(tmp_path):
    class Unprintable(nn.Linear):
        def __repr__(self):
            raise AssertionError("Printing is slow, and waits for the GPU.")

    assert save(tmp_path, {"model": Unprintable(1, 1)}).parts == ["model"]


def test_nesting_works_up_to_the_limit_and_is_refused_beyond(tmp_path):
    value = torch.ones(1)
    for _ in range(64):
        value = {0: value}
    assert_same(save(tmp_path, {"deep": value}).load()["deep"], value)
    with pytest.raises(mp.UsageError, match="nests more than 64 levels"):
        save(tmp_path, {"deep": [value]})


def test_views_that_start_at_one_address_are_tied_only_where_they_are_alike(tmp_path):
    square = torch.arange(4.0).view(2, 2)
    views = {"whole": square, "turned": square.t(), "again": square.detach(), "row": square[0]}
    views["turned again"] = square.t()
    checkpoint = save(tmp_path, {"views": views})
    assert checkpoint.manifest.tensor_ids == ["views/whole", "views/turned", "views/row"]
    assert_same(checkpoint.load()["views"], views)
