from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class TorchCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "torch_cpu.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # x86 insists on triton-cpu.
            super().check_and_update_config(config)
