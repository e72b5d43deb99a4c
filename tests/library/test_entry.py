"""The compiled steps of a call say of a tensor what torch says, and keep nothing alive."""

import struct
import sys
import weakref

import pytest
import torch

from nvfp4_dual_gemm._library import entry, signatures


def call(kind, *arguments):
    return entry.load().call({}, lambda _: kind, slice(0), arguments)


def packed(*arguments, addresses=(0,), values=()):
    """The struct and the tensors that a launch is given, and the outputs."""
    launches = []
    new = entry.blank((2,), torch.float32, torch.device("cpu"))
    kind = entry.Kind(
        (new, new), bytes(addresses), bytes(values), b"end", lambda *a: launches.append(a)
    )
    outputs = call(kind, *arguments)
    return *launches[0], outputs


def test_a_kind_is_worked_out_once_for_calls_that_are_alike():
    kinds, worked_out, t = {}, [], torch.zeros(8)

    def work_out(arguments):
        worked_out.append(arguments[1:])
        return lambda later: later[1]

    calls = (t, 1, "a"), (t + 1, 2, "a"), (t, 3, "b"), (t[1:], 4, "a"), (t, 5, "b")
    results = [entry.load().call(kinds, work_out, slice(2, 3), each) for each in calls]
    assert results == [1, 2, 3, 4, 5]
    assert worked_out == [(1, "a"), (3, "b"), (4, "a")]


@pytest.mark.parametrize(("start", "overlaps"), [(0, False), (1, True), (11, True), (12, False)])
def test_an_input_may_touch_out_but_not_overlap_it(start, overlaps):
    memory, events = torch.zeros(16, dtype=torch.uint8), []
    out, x = memory[4:12], memory[start : start + 4]
    filling = entry.Filling(struct.pack("3q", 0, 4, 8), events.append, lambda _: None)
    assert call(entry.Kind((), b"", b"", b"", lambda *_: None, filling), None, x, out) is out
    assert events == [1] * overlaps


def test_traits_tell_apart_all_that_the_rules_look_at(device):
    base = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
    freed = base[:8].clone()
    freed.untyped_storage().resize_(0)
    different = [
        base[:8],
        base[:7],
        base[::2],
        base[None, :8],
        base[:8].view(torch.float16),
        base.flatten()[1:129].view(8, 16),
        freed,
        freed.new_empty((8, 16), device="meta"),
        base[0, 0],
        None,
        1.0,
    ]
    traits = entry.load().traits
    assert len({traits((t,)) for t in different}) == len(different)
    assert traits((base[:8], None)) != traits((None, base[:8]))
    assert traits((base[:8],)) == traits((base[8:],)) == traits((torch.nn.Parameter(base[8:]),))


def test_a_tensor_that_changes_in_place_is_seen_to(device):
    traits, t = entry.load().traits, torch.zeros(8, 8, device=device)
    before = traits((t,)), packed(t)[0]
    t.data = t.T.clone()
    assert traits((t,)) != before[0] and packed(t)[0] != before[1]


def test_a_call_is_packed_as_c_lays_it_out(device):
    t, absent = torch.zeros(8, device=device)[3:], entry.ABSENT
    call, tensors, outputs = packed(
        -1.0, None, t, 2, addresses=(2, 1, absent, 5), values=(3, absent, 0)
    )
    addresses = t.data_ptr(), 0, 0, outputs[1].data_ptr()
    assert call == struct.pack("4P3d3s", *addresses, 2.0, 1.0, -1.0, b"end")
    assert list(map(id, tensors)) == list(map(id, (t, None, None, outputs[1])))


def test_an_argument_of_another_type_raises():
    with pytest.raises(TypeError, match="must be real number, not str"):
        packed(None, "1", values=(1,))
    with pytest.raises(RuntimeError, match="needs a tensor or None"):
        packed([1])


@pytest.mark.parametrize("shape", [(3, 5), (0, 8), (7,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_an_allocator_makes_what_torch_would(shape, dtype, device):
    right = torch.empty(shape, dtype=dtype, device=device)
    allocate = entry.allocator(shape, dtype, right.device)
    made, other = allocate(), allocate()
    assert type(made) is torch.Tensor and not made.is_inference()
    for trait in ("dtype", "shape", "device"):
        assert getattr(made, trait) == getattr(right, trait)
    assert made.stride() == right.stride()
    assert not made.numel() or made.data_ptr() != other.data_ptr()
    with torch.inference_mode():
        assert allocate().is_inference()


def test_nothing_is_kept_alive(device):
    t = entry.allocator((8,), torch.float32, torch.device(device))()
    references = sys.getrefcount(t)
    entry.load().traits((t,))
    outputs = packed(t, addresses=(0, 1, 2))[2]
    assert sys.getrefcount(t) == references
    storages = [weakref.ref(each.untyped_storage()) for each in (t, *outputs)]
    assert all(storage() is not None for storage in storages)
    del t, outputs
    assert all(storage() is None for storage in storages)


def test_too_large_an_output_raises_torchs_own_error(device):
    steps, vast = entry.load(), torch.zeros(1, device=device).expand(2**50)
    dense = steps.traits((vast,))[:-8] + struct.pack("q", 1)  # The traits end with the stride.
    error = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    with pytest.raises(error, match="allocate"):
        steps.empty(dense, lambda: torch.empty(2**50, device=device))


@pytest.mark.parametrize(
    "name", [name for name, each in vars(signatures).items() if type(each) is signatures.Signature]
)
def test_a_signature_is_its_operators_schema(name):
    """And a kind of call rests on every argument that is neither a tensor nor a value."""
    signature, operators = getattr(signatures, name), torch.ops.nvfp4_dual_gemm
    operator = getattr(operators, name.lower() + "_out" * (signature.arguments[-1] == "out"))
    schema = {each.name: str(each.type) for each in operator.default._schema.arguments}
    assert tuple(schema) == signature.arguments
    tensors = [name for name, kind in schema.items() if "Tensor" in kind]
    assert tensors == list(signature.tensors(signature.arguments))
    others = [name for name in schema if name not in (*tensors, *signature.values)]
    assert tuple(others) == signature.arguments[signature.options]
