import io
import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from fp8lab import compare, load
from fp8lab.interop.files import save

SMALL = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
CODES = np.arange(256, dtype=np.uint8).reshape(16, 16)


def as_torch(name):
    return torch.from_numpy(CODES.copy()).view(getattr(torch, name))


def same_bits(got, wanted):
    return (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def handmade(header, data=b""):
    text = json.dumps(header).encode()
    Path("x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return "x.safetensors"


@pytest.mark.parametrize("name", [*SMALL, "bfloat16", "float16", "int32"])
def test_every_dtype_comes_bit_for_bit_from_torch_and_from_the_safetensors_library(name):
    torch.save({"x": as_torch(name)}, "x.pt")
    safetensors.torch.save_file({"x": as_torch(name)}, "x.safetensors")
    for path in ("x.pt", "x.safetensors"):
        assert same_bits(load(path)["x"], CODES.view(name))


def test_the_safetensors_library_reads_what_we_write():
    names = [*SMALL[:4], "bfloat16", "int64"]
    save(Path("x.safetensors"), {name: CODES.view(name).T for name in names}, "test")
    for name, x in safetensors.torch.load_file("x.safetensors").items():
        assert x.dtype == getattr(torch, name)
        assert torch.equal(x.T.contiguous().view(torch.uint8), torch.from_numpy(CODES))


def test_packed_fp4_is_unpacked():
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"x": packed}, "x.pt")
    safetensors.torch.save_file({"x": packed}, "x.safetensors")
    for path in ("x.pt", "x.safetensors"):
        assert load(path)["x"].astype(float).tolist() == [[0.5, 1, 6, -6]]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_nested_dump_with_values_views_and_numpy(zipped):
    x = torch.arange(24.0).reshape(2, 3, 4).bfloat16().requires_grad_()
    dump = {
        "inputs": {"q": x.transpose(0, 2)[1::2], "bias": None, "wide": torch.ones(1).expand(2, 3)},
        "outs": (torch.tensor(2.0), None),
        "causal": True,
        "lengths": [0, 3, np.int64(7)],
        "cu_seqlens": np.array([[0, 3], [7, 9]], ">i4").T,
        "scale": 1 / np.sqrt(64),
    }
    torch.save(dump, "x.pt", _use_new_zipfile_serialization=zipped)
    found = load("x.pt")
    assert found.pop("inputs.q").astype(float).tolist() == dump["inputs"]["q"].tolist()
    assert {name: np.asarray(x).tolist() for name, x in found.items()} == {
        "inputs.bias": None,
        "inputs.wide": [[1, 1, 1]] * 2,
        "outs.0": 2,
        "outs.1": None,
        "causal": True,
        "lengths": [0, 3, 7],
        "cu_seqlens": [[0, 7], [3, 9]],
        "scale": 0.125,
    }


def test_tensors_that_were_on_a_gpu_load_without_one(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(torch.ones(2), "x.pt")
    assert b"cuda:3" in Path("x.pt").read_bytes()
    assert load("x.pt")["out"].tolist() == [1, 1]


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_file_runs_code(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"x": Touches()}, "x.pt")
    torch.save({"x": np.array([None])}, "objects.pt")
    np.savez("x.npz", x=np.array([Touches()]))
    for path in ("x.pt", "objects.pt", "x.npz"):
        with pytest.raises(ValueError, match=r"never loaded|not loaded"):
            load(path)
    assert not Path("ran").exists()


def test_numpy_files_as_numpy_writes_them(rng):
    x = rng.standard_normal((3, 5))
    arrays = {
        "f": np.asfortranarray(x),
        "big": x.astype(">f4"),
        "none": x[:0],
        "on": np.array(True),
    }
    np.savez_compressed("x.npz", layout="bhsd", e5m2=CODES.view(ml_dtypes.float8_e5m2), **arrays)
    found = load("x.npz")
    assert found["layout"] == "bhsd"
    assert same_bits(found["e5m2"], CODES.view(ml_dtypes.float8_e5m2))
    for name, wanted in arrays.items():
        np.testing.assert_array_equal(found[name], wanted)
    np.save("x.npy", x)
    assert compare(load("x.npy"), x).ok


def test_bytes_of_unknown_format_are_never_guessed():
    e4m3, bf16 = CODES.view("float8_e4m3fn"), CODES.view("bfloat16")
    np.savez("x.npz", q=e4m3, k=CODES, dq=bf16, q_scale=CODES)
    with pytest.raises(ValueError, match=r"x.npz: 'q' .* formats=\{'q': FORMAT\}, or --format q="):
        load("x.npz")
    with pytest.raises(ValueError, match="'dq' holds 2-byte"):
        load("x.npz", formats="e4m3")
    found = load("x.npz", formats={None: "e4m3", "d*": "bf16"})
    assert all(same_bits(found[n], x) for n, x in {"q": e4m3, "k": e4m3, "dq": bf16}.items())
    assert found["q_scale"].dtype == np.uint8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": {"y": "e4m3"}}, "no tensor called 'y'"),
        ({"formats": "e4m3"}, "gives float8_e4m3fn, but no tensor"),
        ({"formats": {"x": "bf16"}}, "it holds float64"),
        ({"formats": "fp8"}, "formats must name one of e4m3"),
        ({"shape": (2,)}, "shape is for raw files"),
        ({"max_bytes": 15}, "over the limit of 15.*max_bytes"),
        ({"max_bytes": "1G"}, "max_bytes must be"),
    ],
)
def test_no_option_is_ignored(options, message):
    np.savez("x.npz", x=np.ones(2))
    with pytest.raises(ValueError, match=message):
        load("x.npz", **options)


def test_raw_files():
    CODES.tofile("x.bin")
    assert same_bits(load("x.bin", formats="bf16", shape=(16, -1))["out"], CODES.view("bfloat16"))
    for options, message in (
        ({}, "256 raw bytes need shape=.* and formats="),
        ({"shape": (256,)}, "need formats="),
        (
            {"shape": (300,), "formats": "e4m3"},
            "truncated.*takes 300 bytes, and the file holds 256",
        ),
        ({"shape": (100,), "formats": "e4m3"}, "not of that shape"),
        ({"shape": (-1, 7), "formats": "e4m3"}, "a multiple of 7"),
        ({"shape": (-1, -1), "formats": "e4m3"}, "shape must hold sizes"),
        ({"shape": (256,), "formats": "e2m1"}, "unpack_fp4"),
    ):
        with pytest.raises(ValueError, match=message):
            load("x.bin", **options)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npy", ".npz"])
def test_a_file_that_is_cut_anywhere_is_refused_as_truncated(suffix):
    x, path = np.ones(300, np.float32), Path("x" + suffix)
    {
        ".pt": lambda: torch.save(torch.from_numpy(x), path),
        ".safetensors": lambda: safetensors.torch.save_file({"x": torch.from_numpy(x)}, path),
        ".npy": lambda: np.save(path, x),
        ".npz": lambda: np.savez(path, x=x),
    }[suffix]()
    whole = path.read_bytes()
    for size in (0, 1, 3, 7, 9, 40, 200, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"x{suffix}: .*truncated"):
            load(path)


def test_claims_are_checked_before_anything_is_allocated():
    header = io.BytesIO()
    about = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    np.lib.format.write_array_header_1_0(header, about)
    Path("x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    handmade({"x": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]}})
    for path in ("x.npy", "x.npz", "x.safetensors"):
        with pytest.raises(ValueError, match="header claims 4,398,046,511,104 bytes"):
            load(path)
    torch.save(torch.ones(1).expand(1 << 40), "x.pt")
    with pytest.raises(ValueError, match="over the limit"):
        load("x.pt")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([], "not a JSON object"),
        ({"x": 3}, "entry for 'x' is damaged"),
        ({"x": {"dtype": "F6", "shape": [1], "data_offsets": [0, 1]}}, "one of the dtypes"),
        ({"x": {"dtype": "U8", "shape": [-1], "data_offsets": [0, 1]}}, "which is not valid"),
        ({"x": {"dtype": "U8", "shape": [2], "data_offsets": [0, 1]}}, "header is damaged"),
        ({"__metadata__": {"fp8lab": '{"version": 2}'}}, "of version 2"),
    ],
)
def test_damaged_headers_give_their_cause(header, message):
    with pytest.raises(ValueError, match=message):
        load(handmade(header, bytes(8)))


def test_metadata_gives_values():
    metadata = {"format": "pt", "causal": "True", "window": "[8, 0]", "layout": "bhsd"}
    found = load(handmade({"__metadata__": metadata}))
    assert found == {"causal": True, "window": [8, 0], "layout": "bhsd"}
