"""A GPU setup that cannot run is refused at start-up, with the cause and a remedy."""

import sys
from unittest.mock import Mock

import pynvml
import pytest
import torch

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.worker.device.devices import host_has_gpu, select_device
from tests.gpu import flash_attn_double
from tests.gpu.target import HALF, SETTINGS

FLASH = SETTINGS | {"attention_backend": "flash-attn", "dtype": str(HALF).removeprefix("torch.")}


@pytest.fixture
def host(monkeypatch):
    """Hides all GPUs from torch, and gives a function that sets the driver and torch's build."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def describe(driver, cuda, hip=None):
        no_driver = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=None if driver else no_driver))
        monkeypatch.setattr(pynvml, "nvmlShutdown", Mock())
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("Error 802")))

    return describe


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("driver", "cuda", "cause"),
    [
        ("550.54.15", "13.0", "needs NVIDIA driver 580 or later, and the driver is 550.54.15"),
        ("580.95.05", None, "is built without CUDA"),
        ("580.95.05", "13.0", "cannot start CUDA: Error 802"),
    ],
)
def test_a_gpu_that_torch_cannot_use(tiny_model, host, device, driver, cuda, cause):
    host(driver, cuda)
    with pytest.raises(NanoserveError, match=f"{cause}; to run on the CPU.*--device cpu"):
        LLM(tiny_model, device=device)
    assert select_device(Settings(device="cpu")).type == "cpu"


def test_a_gpu_that_torch_was_not_built_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    with pytest.raises(NanoserveError, match=r"cannot use it: no kernel image.*--device cpu"):
        select_device(Settings())


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_auto_takes_the_cpu_if_the_gpus_are_hidden(host, monkeypatch, hidden):
    host("550.54.15", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert select_device(Settings()).type == "cpu"


def test_a_gpu_is_also_found_by_its_device_file(host, tmp_path):
    host(driver=None, cuda="13.0")
    (tmp_path / "dev").mkdir()
    for name in "nvidiactl", "kfd":
        (tmp_path / "dev" / name).touch()
    assert not host_has_gpu(tmp_path)
    host(driver=None, cuda=None, hip="7.0")
    assert host_has_gpu(tmp_path)
    host(driver=None, cuda="13.0")
    (tmp_path / "dev/nvidia3").touch()
    assert host_has_gpu(tmp_path)


@pytest.mark.parametrize(
    ("version", "capability", "refusal"),
    [
        ("4.0.0b36", (8, 0), "4.0.0b36 cannot read a paged KV cache on sm_80, which 4.0.0b39"),
        ("4.0.0b36", (8, 9), "on sm_89"),
        ("4.0.0b9", (12, 0), "on sm_120"),
        ("2.8.3", (7, 5), "needs sm_80 or later, and this GPU is sm_75"),
        ("4.0.0b36", (9, 0), None),
        ("4.0.0b43", (8, 0), None),
        ("2.8.3", (8, 0), None),
    ],
)
def test_flash_attn_on_a_chip_where_it_cannot_read_a_paged_cache(
    tiny_model, monkeypatch, version, capability, refusal
):
    flash_attn_double.install(version[0], monkeypatch, version)
    monkeypatch.setattr(Chip, "of", lambda _: Chip(4, 64 << 10, capability=capability))
    monkeypatch.setattr("nanoserve.worker.model_runner.ModelRunner.start", Mock())
    if refusal:
        with pytest.raises(NanoserveError, match=f"{refusal}.*; use attention_backend triton"):
            LLM(tiny_model, **FLASH)
    else:
        assert LLM(tiny_model, **FLASH)._engine.scheduler.limits.kernels == "flash-attn"


def test_flash_attn_2_refuses_small_blocks(tiny_model, monkeypatch):
    flash_attn_double.install("2", monkeypatch)
    with pytest.raises(NanoserveError, match="kvcache_block_size is 16; this flash-attn needs 256"):
        LLM(tiny_model, kvcache_block_size=16, **FLASH)


def test_an_fp8_cache_needs_the_triton_kernels(tiny_model):
    with pytest.raises(NanoserveError, match="kv_cache_dtype fp8 needs a GPU; on a CPU use int8"):
        LLM(tiny_model, device="cpu", kv_cache_dtype="fp8")
    with pytest.raises(NanoserveError, match="cannot read kv_cache_dtype fp8; use attention_back"):
        LLM(tiny_model, kv_cache_dtype="fp8", **FLASH)


def test_a_back_end_that_is_missing_is_named(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(NanoserveError, match=r"flash-attn cannot be imported.*install the"):
        LLM(tiny_model, **FLASH)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(NanoserveError, match="attention_backend triton needs a GPU"):
        LLM(tiny_model, device="cpu", attention_backend="triton")
