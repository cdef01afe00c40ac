"""The rules that recognise out-of-memory messages. The first that matches decides.

docs/oom-rules.md is generated from this table by docs/oom_rules.py.
"""

from rank0util.oom.rule import OomRule, check
from rank0util.oom.vocabulary import (
    ACCELERATORS,
    COLLECTIVE_WORDS,
    DEVICE_WORDS,
    ENOMEM_TRANSLATED,
    EXHAUSTED,
    HOST_LIBRARIES,
    HOST_WORDS,
    NOT_ABOUT_BATCHES,
    NOT_SCHEDULED,
    ON_CHIP,
    OTHER_CAUSES,
    REFUSED,
    STATUS_CODES,
)

UNNAMED = "unnamed-memory"
"""The rule for text that does not say which memory ran out."""

_GITHUB = "https://github.com/"
_LEVEL_ZERO = r"(?:triton error \[ze\]|l0 runtime error): (?:0x)?"
_ATOMIC_SLOTS = r"atomic-\w{1,8} slots, but warp"
_NO_SHORTAGE = rf"{NOT_ABOUT_BATCHES}|{OTHER_CAUSES}|{_ATOMIC_SLOTS}"
_WINDOWS_COMMIT = (r"winerror (?:1455|8|14)\]", r"os error 1455\)", r"paging file is too small")

# fmt: off
_KILLED = (
    OomRule(
        "slurm-kill",
        (r"oom[-_ ]kill events?", r"tasks? [\d,-]{1,80}: out of memory",
         r"exceeded (?:job|step) memory limit",
         r"(?:job|step|stepid=) ?[\w.+]{1,30} exceeded (?:virtual )?memory limit",
         r"task \d+ \(\d+\) out of memory", r"oom detected [1-9]\d* job",
         r"oom detected 0 job and [1-9]", r"detected [1-9]\d* out-of-memory events",
         r"step tasks have been oom killed",
         r"(?:state[:=]? ?|failed, | )out_of_me(?:mory|\+)(?: \(exit|, exit| {1,20}\d+:\d+|$)"),
        memory="host", retryable=False,
        vendor="Slurm", source=f"{_GITHUB}hafs-community/HAFS/issues/101",
        example="slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
        advice="Raise --mem or --mem-per-cpu. `sacct -j JOB -o JobID,MaxRSS,ReqMem` shows the use.",
    ),
    OomRule(
        "scheduler-kill",
        (r"term_memlimit", r"\bterm_swap\b", r"reaching lsf (?:memory|swap) usage limit",
         r"\b(?:p?v?mem|swap) (?:job total )?\d[\w. ]{0,20} exceeded limit",
         r"cgroup mem(?:sw|ory|ory\+swap)? limit exceeded",
         r"exceeds job (?:master )?(?:hard|soft) limit \W{0,2}(?:[hs]_(?:vmem|rss|data)|m_mem_free)",
         r"execd enforced [hs]_(?:vmem|rss) limit",
         r"exceeded a memory resource limit", r"gone over (?:cgroup )?memory limit",
         r"running beyond (?:physical|virtual) memory limits",
         r"killed [^\n]{0,40}for exceeding (?:physical )?memory limit"),
        memory="host", retryable=False,
        vendor="LSF, PBS, Grid Engine, HTCondor, YARN", source=f"{_GITHUB}marbl/canu/issues/530",
        example="TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
    ),
    OomRule(
        "container-kill", (r"\boomkilled\b(?!\W{1,4}false)", r"low on resource: \[?memory"),
        memory="host", retryable=False,
        vendor="Kubernetes, Docker", source=f"{_GITHUB}kubernetes/kubernetes/issues/112927",
        example="Reason: OOMKilled",
        advice="Raise the container's memory request and limit.",
    ),
    OomRule(
        "kernel-kill",
        (r"out of memory: kill(?:ed)? process", r"invoked oom-killer",
         r"killed process \d+ [^\n]{1,40}total-vm:", r"oom-kill:constraint",
         r"cgroup out of memory", r"kernel counted an oom kill",
         r"killed by (?:the )?(?:kernel(?:'s)? )?(?:oom|out.of.memory)",
         r"\boom[ -]killed"),
        memory="host", retryable=False,
        vendor="Linux", source=f"{_GITHUB}equinor/ert/issues/7797",
        example="Out of memory: Killed process 4242 (python)",
    ),
    OomRule(
        "worker-kill",
        (r"running low on memory", r"% of the memory on node", r"killed due to memory pressure",
         r"exceeded \d+% memory budget", r"ray\.exceptions\.outofmemoryerror",
         r"crashed after using all available ram"),
        memory="host", retryable=False,
        vendor="Ray, Dask, Colab", source=f"{_GITHUB}ray-project/ray/pull/30312",
        example="Task was killed due to the node running low on memory.",
        advice="Run fewer tasks at once on each node.",
    ),
)

_PYTORCH_ON_THE_CPU = OomRule(
    "cpu-allocator",
    (r"cpuallocator: (?:can't allocate|not enough) memory", r"c10 out of memory",
     r"failed to allocate \d+ bytes[^\n]{0,40} on device 'cpu'"),
    memory="host",
    vendor="PyTorch, Warp", source=f"{_GITHUB}JingyunLiang/VRT/issues/49",
    example="DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
)

_SHARED = (
    OomRule(
        "dataloader-bus-error",
        (r"killed by signal: bus error", r"unexpected bus error encountered in worker"),
        memory="shm", retryable=False,
        vendor="PyTorch", source=f"{_GITHUB}pytorch/pytorch/issues/5040",
        example="DataLoader worker (pid 42) is killed by signal: Bus error.",
    ),
    OomRule(
        "collective-shm", (r"no space left on device", r"failed to extend /dev/shm"),
        near=r"ccl-", memory="shm", retryable=False,
        vendor="NCCL, RCCL", source=f"{_GITHUB}pytorch/ci-infra/pull/490",
        example="NCCL WARN Error: failed to extend /dev/shm/nccl-x to 5967876 bytes",
        advice="NCCL_SHM_DISABLE=1 avoids shared memory, at some cost in speed.",
    ),
    OomRule(
        "tensor-shm",
        (r"unable to (?:write to|resize) file </torch_", r"unable to allocate shared memory",
         r"shared file mapping: [^\n]{0,200}<1455>", r"allocate shared memory segment: no space",
         r"no space left on device: '/(?:dev/shm/|psm_)", r"objectstorefullerror:",
         r"object store (?:because it )?is full"),
        unless=r"permission denied|not supported|disk is full", memory="shm",
        vendor="PyTorch, Ray", source="libtorch_cpu.so in torch 2.13",
        example="unable to write to file </torch_1_2_0>: No space left on device (28)",
    ),
)

_DEVICE = (
    OomRule(
        "collective-host",
        (r"failed to (?:cuda|hip) host alloc", r"failed to (?:m|re)alloc \d", r"failed to allocate cpu ",
         r"\b[mc]alloc\([^\n]{0,40}\) returned null"),
        near=COLLECTIVE_WORDS, memory="host", retryable=False,
        vendor="NCCL, RCCL", source="include/alloc.h in NCCL",
        example="NCCL WARN Failed to CUDA host alloc 4096 bytes",
    ),
    OomRule(
        "collective", (*EXHAUSTED, *REFUSED, *STATUS_CODES, r"\ballocation failed"),
        near=COLLECTIVE_WORDS, retryable=False,
        vendor="NCCL, RCCL, HCCL and the like", source=f"{_GITHUB}NVIDIA/nccl/issues/962",
        example="NCCL WARN Failed to CUDA calloc 6291456 bytes",
    ),
    OomRule(
        "search-exhausted", r"out-of-memory \(oom\) error even when batch size is 1",
        retryable=False,
        vendor="DeePMD-kit", source="deepmd/utils/batch_size.py in DeePMD-kit",
        example="The callable still throws an out-of-memory (OOM) error even when batch size is 1!",
    ),
    OomRule(
        "bitsandbytes", r"error out of memory at line \d+ in file",
        retryable=False,
        vendor="bitsandbytes, which then exits",
        source=f"{_GITHUB}bitsandbytes-foundation/bitsandbytes/issues/464",
        example="Error out of memory at line 380 in file /src/csrc/ops.cu",
    ),
    OomRule(
        "deepmd", (r"deepmd-kit oom\b", r"memory is not enough, thus an error has been raised"),
        vendor="DeePMD-kit", source="source/lib/include/errors.h in DeePMD-kit",
        example="DeePMD-kit Error: DeePMD-kit OOM: CUDA Assert",
    ),
    OomRule(
        "device-allocator",
        (rf"\b(?:{ACCELERATORS})(?: backend)? out of memory\b", r"(?<!cpu) out of memory\. tried to allocate",
         r"would exceed allowed memory", r"(?:^|error: )allocation on device ?$",
         r"would exceed per_process_memory_fraction", r"not enough memory for workspace",
         r"can not allocate memory block with size larger", r"\ballocate failed to allocate \d"),
        vendor="PyTorch on any accelerator", source=f"{_GITHUB}opendatalab/MinerU/issues/1725",
        example="CUDA out of memory. Tried to allocate 2.00 GiB.",
        advice="If much is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    OomRule(
        "on-chip-memory", r"out of memory in memory space [vs]mem",
        certain=False,
        vendor="XLA on TPUs", source=f"{_GITHUB}pytorch/xla/issues/9524",
        example="RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem",
        advice="This is a kernel's scratch memory. Smaller blocks may matter more than a smaller batch.",
    ),
    OomRule(
        "host-side-of-device", (*EXHAUSTED, *STATUS_CODES, r"\b207001\b",
         r"nrt_fail_host_mem_alloc", r"pin memory failed"),
        near=HOST_WORDS, memory="host",
        vendor="Any accelerator runtime", source=f"{_GITHUB}heterodb/pg-strom/issues/215",
        example="cudaHostAlloc failed: out of memory",
        advice="If the memory was pinned, try pin_memory=False.",
    ),
    OomRule(
        "library-status", (*STATUS_CODES, r"error memory allocation failed"),
        vendor="cuBLAS, cuDNN, cuFFT, CUTLASS, hipBLAS, MIOpen, OpenCL and the like",
        source=f"{_GITHUB}QwenLM/Qwen3/issues/873",
        example="CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ),
    OomRule(
        "numeric-status",
        (r"\b(?:cuda|curesult|hip) (?:runtime |driver )?(?:error|failure)"
         r"(?:(?: at \S{1,200})? code| +result)?\W{1,3}2\b",
         r"triton error \[hip\]: +code: 2\b", rf"{_LEVEL_ZERO}(?:70000003|1879048195)\b",
         r"\bcl(?:create|enqueue)\w{1,20} \(-4\)"),
        unless=OTHER_CAUSES,
        vendor="CUDA, HIP, Level Zero, OpenCL", source=f"{_GITHUB}fzyzcjy/torch_memory_saver/issues/4",
        example="CUresult error  result=2 file=csrc/saver.cpp",
    ),
    OomRule(
        "allocator-assert", r"(?:nvml_success == r|handles_\.at\(i\)) internal assert failed",
        near=r"cachingallocator",
        vendor="PyTorch on MIG and Jetson, or with expandable segments",
        source=f"{_GITHUB}pytorch/pytorch/issues/185240",
        example="NVML_SUCCESS == r INTERNAL ASSERT FAILED at c10/cuda/CUDACachingAllocator.cpp:995",
    ),
    OomRule(
        "metal",
        (r"invalid buffer size: [\d.]{1,20} ?[kmgt]i?b", r"greater than the maximum allowed buffer size",
         r"metal buffer\. the max buffer length", r"\[(?:metal::)?malloc(?:_or_wait)?\] unable to allocate"),
        vendor="Apple MPS, MLX", source=f"{_GITHUB}ml-explore/mlx/issues/63",
        example="Invalid buffer size: 9.75 GB",
    ),
    OomRule(
        "ascend",
        (r"(?:code|result|ret)\W{0,3}(?:is )?207001\b", r"\bel0004\b", r"failed to apply for memory",
         r"memory (?:pool )?not enough[:,] (?:alloc size|current free|total mem|graph)",
         r"#umsg#memory not enough",
         r"memory isn't enough(?: and alloc failed|, node)", r"out of memory!!! request memory size",
         r"alloc size : \d+ is more than total mem size", r"allocdevicemem\w{0,20} failed",
         r"alloc (?:ge|device) mem(?:ory)? failed", r"malloc (?:1g )?physical memory failed",
         r"allocate (?:continuous|outputs?|symmetric|(?:dynamic )?workspace|somas whole block) memory failed",
         r"allocate device memory of data queue failed", r"allocfeaturememory error"),
        vendor="Huawei Ascend, MindSpore", source=f"{_GITHUB}PKU-YuanGroup/Helios/issues/62",
        example="aclrtMalloc failed, error code is 207001",
    ),
    OomRule(
        "neuron", (r"status=4,? message=\W?allocation failure", r"\bn(?:rt|err)_resource\b",
                   r"\bncc_eoom\d", r"peak hbm usage[^\n]{1,40} exceeds", r"neff won't be able to load",
                   r"exceeds (?:the )?(?:hbm|high-bandwidth memory) limit",
                   r"exceeds [\d.]{1,20} ?gb hbm", r"failed to allocate [^\n]{1,60} on nd \d+"),
        vendor="AWS Neuron", source=f"{_GITHUB}aws-neuron/aws-neuron-sdk/issues/369",
        example="nrt_execute returned NRT_RESOURCE",
    ),
    OomRule(
        "xla",
        (r"attempting to (?:allocate|reserve) [^\n]{1,60}that was not possible", r"exceeded hbm capacity",
         r"resource.?exhausted[^\n]{0,80}(?:failed to allocate|allocation of)",
         r"resource.?exhausted: (?:\w{1,20}: )?error (?:loading program|allocating device buffer)",
         r"failed to allocate request for [^\n]{1,60} on device",
         r"allocating \d+ bytes exceeds the memory limit",
         r"physical device allocation failed", r"failed to allocate work area", r"\bhbm oom\b",
         r"hbmoom\b", r"runtime(?:buffer|program)allocationfailure",
         r"byte size of input/output arguments \(\d+\) exceeds the base limit"),
        vendor="XLA, JAX, TensorFlow", source=f"{_GITHUB}pytorch/xla/issues/1735",
        example="Attempting to reserve 9.00G at the bottom of memory. That was not possible.",
    ),
    OomRule(
        "device-pool",
        (r"allocating <= available failed", r"memory not available to allocate",
         r"maximum pool size exceeded", r"no available memory for the cache blocks",
         r"is smaller than requested bytes", r"on startup is less than desired",
         r"exceeded max size of memory object", r"allocate_physical_memory_to_heap failed"),
        vendor="PaddlePaddle, MIOpen, RMM, vLLM, ONNX Runtime, OpenVINO, NVSHMEM",
        source=f"{_GITHUB}PaddlePaddle/Paddle/issues/8992",
        example="No available memory for the cache blocks.",
    ),
    OomRule(
        "serving", r"\b(?:prefill|decode|kv cache) out of memory",
        vendor="SGLang", source=f"{_GITHUB}sgl-project/sglang-jax/issues/1360",
        example="Decode out of memory. Try to lower your batch size.",
    ),
    OomRule(
        "device-exhausted", EXHAUSTED,
        near=DEVICE_WORDS, unless=rf"{NOT_ABOUT_BATCHES}|{NOT_SCHEDULED}",
        vendor="CUDA, HIP, Level Zero, Vulkan, Metal and any other runtime",
        source=f"{_GITHUB}ggml-org/llama.cpp/issues/5441",
        example="CUDA error: out of memory",
    ),
    OomRule(
        "device-refused", REFUSED,
        near=rf"{DEVICE_WORDS}|devmem", unless=rf"{OTHER_CAUSES}|{HOST_WORDS}",
        vendor="Gaudi, Kokkos, ggml and any other allocator",
        source=f"{_GITHUB}ggml-org/llama.cpp/issues/18160",
        example="Failed to allocate 1024 bytes on device 'cuda:0'",
    ),
)

_HOST = (
    OomRule(
        "memory-error", (r"(?:\b|array|arrow)memoryerror(?::|\(|$)", r"\bbad_alloc\b",
         r"\bbad allocation\b(?! [a-z])"),
        unless=ON_CHIP, memory="host",
        vendor="Python, NumPy, C++", source=f"{_GITHUB}Akegarasu/lora-scripts/issues/170",
        example="MemoryError: std::bad_alloc",
    ),
    OomRule(
        "enomem",
        (r"\[errno 12\]", r"\(os error 12\)", r"\benomem\b", r"\b(?:z|bz|lzma)_mem_error\b",
         r"unable to mmap [^\n]{1,400}\(12\)", *ENOMEM_TRANSLATED),
        unless=r"\btls\b", memory="host",
        vendor="POSIX, zlib", source="errno.ENOMEM in Python",
        example="OSError: [Errno 12] Cannot allocate memory",
    ),
    OomRule(
        "windows-import", _WINDOWS_COMMIT,
        near=r"error loading|dll load failed", memory="host", retryable=False,
        vendor="Windows", source=f"{_GITHUB}pytorch/pytorch/issues/59904",
        example="[WinError 1455] The paging file is too small. Error loading cudnn64_8.dll",
        advice="Enlarge the paging file. Each DataLoader worker loads PyTorch's libraries again.",
    ),
    OomRule(
        "windows-commit", _WINDOWS_COMMIT,
        memory="host",
        vendor="Windows", source=f"{_GITHUB}Comfy-Org/ComfyUI/issues/8065",
        example="The paging file is too small for this operation to complete. (os error 1455)",
        advice="Enlarge the paging file.",
    ),
    OomRule(
        "host-library",
        (r"cannot allocate memory", r"\bmemory allocation of \d+ bytes failed",
         r"allocation would exceed memory limit",
         r"insufficient memory for caching", r"failed to allocate memory for (?:event|scalar)\b",
         r"unable to allocate array data", r"out of memory error: ",
         r"could not allocate (?:[a-z ]{1,20} object|weak reference)",
         r"failed to allocate (?:a [\w.]{1,60} object|cpu )", r"\(\): error allocating (?:type|metaclass)",
         r"\bcpu [\w -]{1,40} allocation failed", r"problem with internal memory allocation",
         rf"{_LEVEL_ZERO}(?:70000002|1879048194)\b",
         r"unable to mmap memory", r"\binit_\w{3,8} failed init", r"not enough mem\. for"),
        unless=_NO_SHORTAGE, memory="host",
        vendor="libc, Rust, pybind11, NumPy, PyTorch", source="libtorch_python.so in torch 2.13",
        example="Could not allocate bytes object!",
    ),
    OomRule(
        "host-exhausted", (*EXHAUSTED, *REFUSED),
        near=rf"{HOST_WORDS}|{HOST_LIBRARIES}", unless=_NO_SHORTAGE, memory="host",
        vendor="OpenCV, MKL, HDF5, LAMMPS and other libraries for the CPU", source="alloc.cpp in OpenCV",
        example="OpenCV error: (-4:Insufficient memory) Failed to allocate 4096 bytes",
    ),
    OomRule(
        UNNAMED, (*EXHAUSTED, *REFUSED),
        unless=_NO_SHORTAGE, memory=None,
        vendor="Any text that does not say which memory", source="jaxlib 0.10",
        example="Out of memory allocating 4096 bytes.",
        advice="`nvidia-smi` shows whether the GPU is full, and the scheduler's accounting whether RAM was.",
    ),
)

_UNCERTAIN = (
    OomRule(
        "killed",
        (r"killed by signal: killed", r"(?:signal:? |with |<signals\.)sigkill\b", r"signal:? 9\b",
         r"(?:exit ?code|return ?code|exit status)\W{0,6}(?:-9|137)\b", r"(?:^|\d |: )killed(?: {2,40}\S|$)",
         r"dataloader worker \(pid[^\n]{1,200}exited unexpectedly", r"process pool was terminated abruptly",
         r"terminatedworkererror:", r"killed by sigkill", r"\bsigkill ?\(-?9\)",
         r"subprocesses has abruptly died"),
        unless=r"time limit|preempt|closing signal|forcefully exiting|memory is an unlikely cause",
        memory="host", certain=False, retryable=False,
        vendor="PyTorch, Python, shells", source="multiprocessing/spawn.py in torch 2.13",
        example="DataLoader worker (pid 42) is killed by signal: Killed.",
        advice="`dmesg` or the scheduler's accounting says whether the kill was for memory.",
    ),
    OomRule(
        "scheduler-limit",
        (r"enforced h_rt, h_cpu, or h_vmem limit", r"hit memory(?:\+swap)? limit at least once"),
        memory="host", certain=False, retryable=False,
        vendor="Grid Engine, Slurm", source="sge_qmaster in Grid Engine 8.1.9",
        example="failed 37 : qmaster enforced h_rt, h_cpu, or h_vmem limit",
    ),
    OomRule(
        "deepmd-neighbors", r"cannot allocate mem for (?:nlist|copied coords)",
        certain=False, retryable=False,
        vendor="DeePMD-kit", source=f"{_GITHUB}deepmodeling/deepmd-kit/issues/4481",
        example="ABORTED: cannot allocate mem for copied coords",
        advice="Look for a collapsed cell or a NaN position: a frame's neighbor list outgrew every attempt.",
    ),
    OomRule(
        "collective-shm-opaque", r"error while creating shared memory segment",
        memory="shm", certain=False, retryable=False,
        vendor="NCCL", source=f"{_GITHUB}NVIDIA/nccl/issues/1518",
        example="NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x (size 5967872)",
    ),
    OomRule(
        "collective-opaque",
        (r"unhandled (?:cuda|hip) error", r"failed to execute operation \w{1,20} from rank",
         r"proxy call to rank \d+ failed"),
        unless=rf"(?:cuda|hip) failure|{OTHER_CAUSES}", certain=False, retryable=False,
        vendor="NCCL, RCCL", source=f"{_GITHUB}NVIDIA/nccl/issues/425",
        example="NCCL error in: ProcessGroupNCCL.cpp:3384, unhandled cuda error",
        advice="Run again with NCCL_DEBUG=WARN to see the cause.",
    ),
    OomRule(
        "setup-allocation",
        (r"allocation (?:of \S{1,40} )?failed", r"(?:failed to|unable to|cannot|could not) alloc",
         r"(?:failed|error) allocating"),
        near=r"nvshmem|cufile", unless=rf"{OTHER_CAUSES}|enough teams",
        memory="host", certain=False, retryable=False,
        vendor="NVSHMEM, cuFile", source="libnvshmem_host.so in NVSHMEM 3.4",
        example="nvshmemi_team_pool allocation failed",
    ),
    OomRule(
        "device-lost", (r"(?:_result|vk)_error_device_lost", r"vk::devicelosterror"),
        certain=False, retryable=False,
        vendor="Level Zero, Vulkan", source=f"{_GITHUB}intel/intel-extension-for-pytorch/issues/780",
        example="level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
    ),
    OomRule(
        "library-opaque",
        (r"(?:blas|dnn|solver|sparse|rand)_status_(?:not_initialized|internal_error|execution_failed)\b",
         r"fft_(?:internal_error|exec_failed)\b", r"cudnn_status_not_supported\b",
         r"cu\w{3,6} internal error", r"miopenstatus(?:internal|unknown)error", r"cusolver error: 7\b",
         r"blas runtime error : library not initialized", r"dnn library initialization failed",
         r"(?:_status_|error: )insufficient[ _](?:resources|workspace)"),
        certain=False,
        vendor="cuBLAS, cuDNN, cuFFT, cuSOLVER and their ROCm twins",
        source=f"{_GITHUB}EleutherAI/lm-evaluation-harness/issues/1689",
        example="cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    ),
    OomRule(
        "no-algorithm",
        (r"unable to find (?:an engine to execute|a valid cudnn algorithm)",
         r"no valid convolution algorithms", r"no algorithm worked",
         r"failed to (?:get|determine best cudnn) convolution algorithm"),
        certain=False,
        vendor="cuDNN", source=f"{_GITHUB}marqo-ai/marqo/issues/101",
        example="Unable to find a valid cuDNN algorithm to run convolution",
    ),
    OomRule(
        "runtime-opaque",
        (r"(?<!launch)_out_of_resources\b", r"out of gpu resources",
         r"driver error: device not ready", r"malloc\] resource limit",
         r"internal assert failed at [^\n]{0,200}cachingallocator\.cpp", r"dst tensor is not initialized",
         r"<= device_total internal assert failed",
         r"blas \w{1,20} launch failed", r"api call failed at [^\n]{0,200}aoti_runner[/\\]"),
        unless=r"nvmlinit", certain=False,
        vendor="Level Zero, OpenCL, ROCm, CUDA, MLX, TensorFlow, AOTInductor",
        source=f"{_GITHUB}intel/compute-runtime/issues/957",
        example="UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)",
    ),
    OomRule(
        "launch-limit", r"invalid configuration argument",
        memory=None, certain=False,
        vendor="CUDA, HIP", source=f"{_GITHUB}pytorch/pytorch/issues/164048",
        example="CUDA error: invalid configuration argument",
    ),
    OomRule(
        "search-failed", r"no executable batch size found",
        certain=False, retryable=False,
        vendor="accelerate", source=f"{_GITHUB}d8ahazard/sd_dreambooth_extension/issues/1282",
        example="No executable batch size found, reached zero.",
    ),
    OomRule(
        "host-opaque",
        (r"could not (?:create|execute) a (?:primitive|memory)(?! descriptor)", r"can't start new thread",
         r"libgomp: thread creation failed", r"failed to map segment from shared object", r"winerror 1450\]",
         r"unable to allocate necessary resources for (?:omp|the monitor) thread"),
        memory="host", certain=False,
        vendor="oneDNN, OpenMP, Python, the loader", source="libtorch_cpu.so in torch 2.13",
        example="could not create a primitive",
    ),
    OomRule(
        "size-limit",
        (r"canuse32bitindexmath", r"32[- ]?bit index", r"(?:than|[<>]=?|exceeds?) int_max",
         r"representable by 32-bit", r"(?:size|stride) calculation overflowed",
         r"integer multiplication overflow", r"array is too big",
         r"maximum allowed (?:size|dimension) exceeded", r"(?:of ndarray|dimension sizes) > 2",
         r"vector larger than max_size", r"input tensor is too large", r"\bcapacity overflow\b",
         r"(?:than|exceeds?) 2(?:\*\*|\^)3[12]\b", r"<=? std::numeric_limits<int(?:32_t)?>::max",
         r"batch size exceeds \(?65535", r"buffer larger than kint32max", _ATOMIC_SLOTS),
        memory=None, certain=False,
        vendor="PyTorch, NumPy, TensorFlow, Rust, Warp", source="libc10.so in torch 2.13",
        example="numel: integer multiplication overflow",
    ),
)
# fmt: on

RULES = [*_KILLED, *_SHARED, _PYTORCH_ON_THE_CPU, *_DEVICE, *_HOST, *_UNCERTAIN]


def register_oom_rule(rule: OomRule) -> None:
    """Put `rule` ahead of all others in this process, in place of any rule with the same name."""
    if not isinstance(rule, OomRule):
        raise TypeError(f"register_oom_rule takes an OomRule, not {type(rule).__name__}")
    check(rule)
    RULES[:] = [rule, *(other for other in RULES if other.name != rule.name)]
