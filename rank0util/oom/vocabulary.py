"""Wordings that many vendors share. The rules combine them with each vendor's own names.

Patterns are in lower case, with bounded repeats only, so that matching takes linear time. Each has a run of
plain text outside any group: the classifier looks for that text first, which is far quicker.
"""

_WHOSE = (
    "gpu|device|host|system|video|cuda|physical|virtual|dynamic|heap|hbm|work|free|available|pre-allocated"
)

EXHAUSTED = (
    rf"\bout[ -]of[ -](?:(?:{_WHOSE}) ){{0,2}}(?:memory|vram)\b"
    r"(?![- ](?:bound|range|region|bank|mapped|protection|messages))",
    r"(?:\b|(?:err|error|status|result|cuda|\bcl|\bgl|dnnl)_)out_of_(?:device_|host_|gpu_)?memory(?![a-z_])",
    r"(?:error|status|result|e_|: ?)outof(?:device|host)?memory\b",
    r"(?:outofmemory|outofdevicememory)(?:error|exception)(?::|\(|$)",
    rf"insuff?icient[ _](?:(?:{_WHOSE}) ){{0,2}}(?:memory|vram|ram)\b",
    rf"(?:not?|n't|not have|n't have)[ _]enough[ _](?:(?:{_WHOSE}) ){{0,2}}(?:memory|vram|ram)\b",
    r"(?:memory|vram)(?:\(id:\d+\))?(?: is not| isn't| not) enough",
    r"memory (?:is )?(?:exhausted|insufficient)",
    r"no (?:more )?memory (?:is )?(?:available|left)",
    rf"(?:allocation|request)[^\n]{{0,40}} exceeds? (?:the )?(?:(?:{_WHOSE}) ){{0,2}}memory\b"
    r"(?! bound| range)",
    r"8007000e\b",
    r"\boom (?:when|while|trying to|on (?:device|gpu)|during|error:)",
    r"(?:cuda|gpu|error:|due to) oom(?:[.:!]| \(|$)",
)
"""Memory is named as the cause."""

_ALLOCATE = r"(?:re|m|c)?alloc(?:ate)?"
_STORAGE = (
    r"[^\n:]{0,60}?(?:memory|buffer|bytes|array|tensor|workspace|region|storage|malloc|\bptr\b"
    r"|\d ?[kmgtpe]i?b?\b)"
)

REFUSED = (
    rf"(?:fail(?:ed|s|ure)?|unable) to {_ALLOCATE} {_STORAGE}",
    rf"(?:can ?not|can't|could ?not|couldn't) {_ALLOCATE} {_STORAGE}",
    r"(?:memory|buffer|bytes|workspace)\)? (?:could not|cannot|can't|couldn't) be allocated(?:/deallocated)?",
    r"(?:mem(?:ory)?|buffer|workspace)[ _]alloc(?:ation)?(?: (?:of |for |\()[^\n]{1,30}?)?[ _](?:still )?"
    r"(?:fail|error\b)",
    r"alloc(?:ate)? (?:device |host )?memory failed",
    r"allocation (?:failed|failure)[^\n]{0,30}(?:size|bytes|memory)",
    r"(?<![a-z])(?:[a-z]{0,8}m|c|re|aligned_|[a-z]{2,4}host)alloc(?:\([^\n()]{0,30}\))?(?: of size \d+)?"
    r" (?:fail(?:ed|s|ure)?\b|returned null)",
    r"(?:_alloc_\w{0,8}mem|get_temporary_buffer) failed",
    r"memory error in (?:m|re)?alloc",
    r"failed to (?:cuda|hip) ?(?:host )?\w{0,8}alloc",
    r"(?:memalloc|memcreate|_malloc)\w{0,12}(?:\(\))? failed(?:[.!]?$| to allocate)",
    r"allocation of \d+ bytes failed",
    r"posix_memalign\([^\n]{0,80}\b12 vs 0",
)
"""An allocation failed. Memory is the cause unless the message gives another."""

# ruff: noqa: RUF001
ENOMEM_TRANSLATED = (
    "немагчыма разьмеркаваць памяць",
    "не може да се задели памет",
    "no s.ha pogut reservar memòria",
    "nelze alokovat paměť",
    "kan ikke tildele hukommelse",
    "nicht genügend hauptspeicher verfügbar",
    "δεν είναι δυνατό να δεσμευτεί μνήμη",
    "mankas sufiĉa memoro",
    "no se pudo asignar memoria",
    "muistin varaaminen ei onnistu",
    "ne peut allouer de la mémoire",
    "non se pode reservar memoria",
    "nema dovoljno memorije",
    "nem foglalható memória",
    "tidak dapat mengalokasikan memori",
    "impossibile allocare memoria",
    "メモリを確保できません",
    "메모리를 할당할 수 없습니다",
    "nepavyko išskirti atminties",
    "kan ikke tildele minne",
    "onvoldoende geheugen beschikbaar",
    "nie można przydzielić pamięci",
    "impossível alocar memória",
    "não foi possível alocar memória",
    "невозможно выделить память",
    "nie je možné prideliť pamäť",
    "pomnilnika ni mogoče dodeliti",
    "не могу да доделим меморију",
    "kan inte allokera minne",
    "bellek ayrılamadı",
    "не вдалося розподілити пам.ять",
    "không thể cấp phát bộ nhớ",
    "无法分配内存",
    "無法配置記憶體",
)
"""What glibc says for "Cannot allocate memory" in other languages."""

STATUS_CODES = (
    r"[a-z]_alloc(?:ation|ator)?_fail(?:ed|ure)\b",
    r"(?:status|error)alloc(?:ation)?failed\b",
    r"_(?:allocator_error|memory_allocation_err)\b",
    r"\b(?:(?:cu|hip)[a-z ]{0,14} (?:error|failure|handle)[ \d]{0,4}|cusparse): "
    r"(?:resource )?allocation failed",
    r"\bthe resource allocation failed",
    r"errormemoryallocation\b",
    r"_(?:status|error|rt)_memory_(?:error|allocation)\b",
    r"_err(?:or)?_(?:nomem|no_memory|bad_alloc|device_alloc)\b",
    r"errornomem\b",
    r"failedtoallocate(?:device)?memory",
)
"""How accelerator libraries spell an allocation failure as a constant, and as its text."""

ACCELERATORS = r"cuda|hip|rocm|xpu|npu|mlu|musa|maca|hpu|tpu|gcu|sdaa|supa|mtia|mps|gpu"

DEVICE_WORDS = (
    rf"(?<![a-z])(?:{ACCELERATORS}|cu[a-z]{{0,8}}_|cupy|cumem|cnrt|acl|device|vram|hbm|video|vulkan|vk|metal"
    r"|opencl|cl_|sycl|level.zero|rmm|tensorrt|trt|xla|miopen|resource.?exhausted)|outofdevice"
    r"|torch\.outofmemoryerror|error code \d: |\[op:|dmlexecution|8007000e|\bdram\b|on tile"
    r"|cu(?:blas|dnn|fft|solver|sparse|tlass|tensor|equivariance|mem)|roc(?:blas|fft|solver|sparse)"
    r"|nvshmem|nvrtc|ncclmemalloc|triton error|onnx ?runtime|via uvm|warp error"
    r"|for tensor\(torch\.size|allocated so far|allocate managed memory|intel\(r\) (?:arc|graphics)"
    r"|warp apic error: [^\n]{1,80}: \d"
    r"|\btdrv:|neuron(?:x|core)|\bascend\b"
    r"|bfcarena|dmlalloc|kiogpu|mtlbuffer|\brtmalloc|\bcn_|when allocating tensor|get_temporary_buffer|_gmem"
)

HOST_WORDS = (
    r"hostalloc|hostmalloc|mallochost|allochost|hostregister|pinned (?:host )?memory|page-locked"
    r"|host[ _]?(?:mem|alloc)|allocator (?:mkl)?cpu|(?:gpu|cuda)_host|on host|pin memory"
    r"|pin_memory allocate|host offloading|host out of memory|(?<![\w:])malloc\(\d"
    r"|\bsparse_status"  # MKL, whose constants are named like cuSPARSE's.
    r"|alloc memory of \d+ size"  # PaddlePaddle's CPU allocator.
)

HOST_LIBRARIES = (
    r"\b(?:cpu|host|ram|heap|virtual memory|system memory|physical memory|swap|java|llvm|forrtl)\b"
    r"|(?<![a-z])(?:py(?:mem|obj)_|posix_mem|aligned_?m?alloc|[mc]alloc|realloc|mmap|s?brk|fork)|alignedmalloc"
    r"|opencv|cv2\.|mkl|pardiso|lapack|openblas|nnpack|dnnl|onednn|qhull|scipy|numpy|pandas|arrow|sqlite|hdf5"
    r"|h5py|netcdf|superlu|fftw|pybind|nanobind|libgomp|duckdb|\bpil\b|zlib|zstd|xml|json::"
    r"|raw data chunk|can't synchronously|tokenizing data|\$ torch:|sizesandstrides"
    r"|error on proc \d|memory\.cpp:\d"
    r"|alloc memory of \d|pymalloc|ptxas|allocated/deallocated|lookup table"
)
"""Signs that a message is from code which allocates on the host alone."""

COLLECTIVE_WORDS = (
    r"ccl (?:warn|error|function)|ccl(?:unhandled\w{1,8}|system|internal)error|distbackenderror"
    r"|\|ccl_error\|"
)

DEVICE_DEAD = (
    r"illegal[ _](?:memory access|instruction|address)",
    r"device-side assert triggered",
    r"misaligned address",
    r"unspecified launch failure",
    r"uncorrectable (?:ecc|nvlink)",
    r"device[ _]?(?:lost|removed|hung)",
)
"""Errors after which every later call on the device fails too."""

NOT_SCHEDULED = r"nodes are available|be scheduled|failedscheduling|unschedulable"
"""A job that asked for more than any node has, and never started."""

OTHER_CAUSES = "|".join(
    (
        *DEVICE_DEAD,
        r"not.?(?:supported|permitted)|invalid.?(?:argument|value|device)|unknown error|permission denied",
        r"too many open files|no space left|static tls|driver version|stream is capturing",
        r"not.?initiali[sz]ed|no cuda-capable device",
        r"memory pools are not enabled|at exact address|input/output error",
        NOT_SCHEDULED,
    )
)

LOCKED_MEMORY = r"\bibv_\w|\bmlock|memlock|virtuallock|ulimit -l|locked memory limit|max locked memory"
"""The limit on pages that a process may lock, which RDMA meets however much memory is free."""

RECOVERED = (
    r"\brecovered from|(?:[,;.:!)]|\band| -) +(?:will |now |so )?"
    r"(?:fall(?:ing|s)? ?back (?:to|on)|retrying|trying again|will retry|will try again)"
    r"(?![^\n]{0,80}\b(?:failed|did not|didn't))"
    r"|\. using \w{1,40} mode instead|\. skipping\.\.\.|using synchronous transfer as"
)
"""A notice that the program has got over the failure."""

ON_CHIP = r"(?:shared|tensor) memory size limit|out of resource: |hardware limit|smem capacity|memory on smem"
"""A kernel's shared memory, which its block sizes fill whatever the batch."""

NOT_ABOUT_BATCHES = rf"{ON_CHIP}|this is not a failure|skipping tactic"
"""On-chip memory, and warnings from a search for a faster algorithm."""

PROCESS_ENDED = (
    r"childfailederror",
    r"processraisedexception",
    r"terminated with the following error",
    r"root cause \(first observed failure\)",
    r"terminate called after throwing",
    r"terminating (?:due to|with) uncaught exception",
    r"\[ft\]\[error\]",  # FasterTransformer throws from threads that nobody guards.
    r"\bmemory allocation of \d+ bytes failed",  # Rust aborts.
    r"(?:llvm|fatal) error: [^\n]{0,80}out of memory",
    r"forrtl: severe",
    r"failed assertion ['`]",  # Metal aborts.
    r"\b(?:ucx +error|pml_ucx|mpi_err_|fatal error in p?mpi_)",  # So does MPI.
)
"""Reports of an error that has already ended its process, so that nothing is left to retry."""
