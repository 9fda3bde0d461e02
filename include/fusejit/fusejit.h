/// @file
/// The C API, for C99 and for any language that can call C.
///
/// A function that can fail returns a status, and then leaves its results and its handles as they
/// were. Strings end in a null character. Unless a comment says otherwise, no pointer may be NULL
/// and none is kept after the function returns. Threads may share a handle while none of them
/// passes it to a function that takes it without `const`.
#ifndef FUSEJIT_FUSEJIT_H
#define FUSEJIT_FUSEJIT_H

// NOLINTBEGIN(modernize-use-using)
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// @name Errors and the version
/// @{

/// How a function ended. Later releases may add values.
typedef enum fusejit_status {
  FUSEJIT_OK = 0,                      ///< It succeeded.
  FUSEJIT_ERROR_INVALID_ARGUMENT = 1,  ///< An argument or a setting breaks a rule.
  FUSEJIT_ERROR_COMPILE = 2,           ///< NVRTC rejected the source. The message has its log.
  FUSEJIT_ERROR_NO_COMPILER = 3,       ///< A compile was needed, and no usable NVRTC was found.
  FUSEJIT_ERROR_NOT_CACHED = 4,        ///< A compile was needed, and compiling is off.
  FUSEJIT_ERROR_DRIVER = 5,            ///< The CUDA driver is missing, too old, or refused a call.
  FUSEJIT_ERROR_IO = 6,                ///< A file could not be read or written.
  FUSEJIT_ERROR_FORMAT = 7,            ///< Stored data is damaged, or is from a newer fusejit.
  FUSEJIT_ERROR_COMMUNICATION = 8,     ///< A rank is missing, out of reach or out of step.
  FUSEJIT_ERROR_OUT_OF_MEMORY = 9,     ///< The host has run out of memory.
  FUSEJIT_ERROR_INTERNAL = 10          ///< Anything else.
} fusejit_status;

/// The message of this thread's latest failure, which lasts until its next. Before any, it is "".
const char* fusejit_last_error(void);

/// The library's version, such as "0.2.0".
const char* fusejit_version(void);

/// @}
/// @name Tensors
/// @{

/// The families of element types, with DLPack's numbers.
enum fusejit_dtype_code {
  FUSEJIT_DTYPE_INT = 0,        ///< Of 8, 16, 32 or 64 bits.
  FUSEJIT_DTYPE_UINT = 1,       ///< Of 8, 16, 32 or 64 bits.
  FUSEJIT_DTYPE_FLOAT = 2,      ///< Of 16, 32 or 64 bits.
  FUSEJIT_DTYPE_BFLOAT = 4,     ///< Of 16 bits.
  FUSEJIT_DTYPE_BOOL = 6,       ///< Of 8 bits.
  FUSEJIT_DTYPE_FP8_E4M3 = 10,  ///< Of 8 bits, with no infinity: torch's float8_e4m3fn.
  FUSEJIT_DTYPE_FP8_E5M2 = 12   ///< Of 8 bits.
};

/// The kinds of memory that a tensor may be in, with DLPack's numbers.
enum fusejit_device_type {
  FUSEJIT_DEVICE_CUDA = 2,          ///< A GPU's own.
  FUSEJIT_DEVICE_CUDA_MANAGED = 13  ///< From cudaMallocManaged.
};

/// In place of a device's index: the stream's device, or the thread's for a default stream.
#define FUSEJIT_CURRENT_DEVICE (-1)

/// An element type. It has the layout of DLPack's `DLDataType`.
typedef struct fusejit_dtype {
  uint8_t code;    ///< A #fusejit_dtype_code.
  uint8_t bits;    ///< The size of an element.
  uint16_t lanes;  ///< Must be 1.
} fusejit_dtype;

/// A view of memory that the caller owns. It has the layout of DLPack's `DLTensor`, so a pointer to
/// one of those can be cast to a pointer to this.
typedef struct fusejit_tensor {
  void* data;              ///< An address on the device.
  int32_t device_type;     ///< A #fusejit_device_type.
  int32_t device_id;       ///< The GPU's index.
  int32_t ndim;            ///< The number of dimensions, up to 8.
  fusejit_dtype dtype;     ///< The elements' type.
  const int64_t* shape;    ///< The size of each dimension.
  const int64_t* strides;  ///< In elements. NULL means contiguous, the last dimension innermost.
  uint64_t byte_offset;    ///< From `data` to the first element.
} fusejit_tensor;

/// @}
/// @name Engines
/// @{

/// Settings for an engine.
typedef struct fusejit_config fusejit_config;

/// Makes the default settings, whatever the environment says.
fusejit_status fusejit_config_create(fusejit_config** config);

/// Makes the default settings, overridden by the `FUSEJIT_` variables that are set.
fusejit_status fusejit_config_from_environment(fusejit_config** config);

/// Sets a field of `fusejit::Config`, such as "cache_size", from text as its variable would have
/// it, such as "512M". An empty value restores the default.
fusejit_status fusejit_config_set(fusejit_config* config, const char* name, const char* value);

/// Frees settings. NULL is ignored.
void fusejit_config_destroy(fusejit_config* config);

/// Finds, compiles and loads kernels. One serves every thread and device.
typedef struct fusejit_engine fusejit_engine;

/// Makes an engine, which loads neither NVRTC nor the driver. A NULL `config` stands for the
/// environment's.
fusejit_status fusejit_engine_create(const fusejit_config* config, fusejit_engine** engine);

/// Frees an engine. Its kernels, calls and communicators stay usable. NULL is ignored.
void fusejit_engine_destroy(fusejit_engine* engine);

/// Where an engine's kernels came from, and what they cost.
typedef struct fusejit_counters {
  uint64_t memory_hits;          ///< Launches whose kernel was already loaded.
  uint64_t bundle_hits;          ///< Kernels from a bundle.
  uint64_t disk_hits;            ///< Kernels from the disk cache.
  uint64_t remote_hits;          ///< Kernels from the remote cache.
  uint64_t compiles;             ///< Kernels from NVRTC.
  uint64_t failed_compiles;      ///< Compiles that gave no kernel.
  uint64_t compile_nanoseconds;  ///< Spent in NVRTC, summed over threads.
  uint64_t load_nanoseconds;     ///< Spent handing kernels to the driver.
} fusejit_counters;

/// Reads an engine's counters.
fusejit_status fusejit_engine_counters(const fusejit_engine* engine, fusejit_counters* counters);

/// @}
/// @name Ops
/// @{

/// A built-in op or a fused function. It lasts as long as the process, as do its strings.
typedef struct fusejit_op fusejit_op;

/// What an op's argument holds.
typedef enum fusejit_argument_kind {
  FUSEJIT_ARGUMENT_TENSOR = 0,       ///< For fusejit_call_set_tensor().
  FUSEJIT_ARGUMENT_INT = 1,          ///< For fusejit_call_set_int().
  FUSEJIT_ARGUMENT_FLOAT = 2,        ///< For fusejit_call_set_float().
  FUSEJIT_ARGUMENT_BOOL = 3,         ///< For fusejit_call_set_bool().
  FUSEJIT_ARGUMENT_DTYPE = 4,        ///< For fusejit_call_set_dtype().
  FUSEJIT_ARGUMENT_ACTIVATION = 5,   ///< For fusejit_call_set_activation().
  FUSEJIT_ARGUMENT_COMMUNICATOR = 6  ///< For fusejit_call_set_communicator().
} fusejit_argument_kind;

/// One of an op's arguments.
typedef struct fusejit_argument_info {
  const char* name;            ///< By which a call sets it.
  fusejit_argument_kind kind;  ///< Says which function sets it.
  bool is_output;              ///< Whether it is a tensor that the op only writes.
  bool is_written;             ///< Whether it is an output, or an input that the op updates.

  /// Whether every call must set it. An output that comes with an optional input, as layer_norm's
  /// `sum` does with `residual`, must be set just when that input is.
  bool is_required;

  /// What an option is until it is set: a value such as "1e-6", or the name of a size or a type in
  /// the signature. Otherwise "".
  const char* default_value;
} fusejit_argument_info;

/// What an op is.
typedef struct fusejit_op_info {
  const char* name;       ///< For a fused function, "fused_" and a hash of its graph.
  const char* summary;    ///< What it computes, in a line.
  const char* signature;  ///< The rules for its tensors' types and shapes, a line for each.
  const char* graph;      ///< A fused function's graph. Otherwise "".
  const fusejit_argument_info* arguments;  ///< The inputs, then the options, then the outputs.
  size_t argument_count;                   ///< The length of `arguments`.
} fusejit_op_info;

/// Lists the built-in ops, in the order of their names. Writes up to `capacity` of them to `ops`,
/// which may be NULL if that is 0, and how many there are to `count`.
fusejit_status fusejit_list_ops(const fusejit_op** ops, size_t capacity, size_t* count);

/// Finds a built-in op, or a fused function in one of the engine's bundles. Keep the result.
fusejit_status fusejit_op_find(const fusejit_engine* engine, const char* name,
                               const fusejit_op** op);

/// Gives the fused function that has this graph, as `plan.graphs` in Python and `Fused::graph` in
/// C++ write it. It needs no bundle.
fusejit_status fusejit_op_from_graph(const char* graph, const fusejit_op** op);

/// Describes an op and its arguments.
fusejit_status fusejit_op_describe(const fusejit_op* op, fusejit_op_info* info);

/// @}
/// @name Bundles
/// @{

/// Compiled kernels, as `fusejit pack` writes them.
typedef struct fusejit_bundle fusejit_bundle;

/// Opens a bundle's file.
fusejit_status fusejit_bundle_open(const char* path, fusejit_bundle** bundle);

/// Opens a bundle that is in memory. The bytes are not copied: they must outlast the handle, every
/// engine that it is added to, and all that is made from those engines.
fusejit_status fusejit_bundle_from_memory(const void* bytes, size_t size, fusejit_bundle** bundle);

/// Frees a handle. Engines that it was added to keep the bundle. NULL is ignored.
void fusejit_bundle_destroy(fusejit_bundle* bundle);

/// Lists the ops and fused functions that a bundle was packed for, as fusejit_list_ops() does.
fusejit_status fusejit_bundle_list_ops(const fusejit_bundle* bundle, const fusejit_op** ops,
                                       size_t capacity, size_t* count);

/// Has an engine look for kernels in a bundle, before it looks in its caches.
fusejit_status fusejit_engine_add_bundle(fusejit_engine* engine, const fusejit_bundle* bundle);

/// Loads all that the engine's bundles were packed for onto a device, so that no first call reads a
/// file or waits for other streams. `device` may be #FUSEJIT_CURRENT_DEVICE.
fusejit_status fusejit_engine_preload(const fusejit_engine* engine, int32_t device);

/// @}
/// @name Communicators
/// @{

/// One rank's end of a group of 1 to 8, for the ops that sum over GPUs.
typedef struct fusejit_communicator fusejit_communicator;

/// Gives `size` bytes at `mine` to all ranks, and writes every rank's to `all`, in order. All ranks
/// are called with the same size. Returns 0 if it succeeded.
typedef int (*fusejit_all_gather)(void* context, const void* mine, void* all, size_t size);

/// How a communicator is made. Start from fusejit_communicator_defaults().
typedef struct fusejit_communicator_options {
  int32_t device;  ///< This rank's GPU, or #FUSEJIT_CURRENT_DEVICE.
  const fusejit_dtype*
      dtypes;          ///< The types that calls may have, whose kernels are loaded at once.
  size_t dtype_count;  ///< Their number. 0 stands for fp32, fp16 and bf16.
  int64_t timeout_ms;  ///< How long a call waits for the other ranks.
  bool peer_memory;    ///< Whether it may write to the other GPUs' memory.
  bool nccl;           ///< Whether it may use NCCL.
} fusejit_communicator_options;

/// The current device, all three types, 30 seconds and both routes.
fusejit_communicator_options fusejit_communicator_defaults(void);

/// Makes this rank's communicator, while the others make theirs. `all_gather` is called a few times
/// with `context`, which may be NULL. NULL `options` stand for the defaults.
fusejit_status fusejit_communicator_create(const fusejit_engine* engine, int32_t rank, int32_t size,
                                           fusejit_all_gather all_gather, void* context,
                                           const fusejit_communicator_options* options,
                                           fusejit_communicator** communicator);

/// Fails if a call that has already run on the GPU failed. Each rank then needs a new communicator.
fusejit_status fusejit_communicator_check(const fusejit_communicator* communicator);

/// Frees a handle. Calls that it was set in keep the communicator, and the last to let go of it
/// waits for the GPU. NULL is ignored.
void fusejit_communicator_destroy(fusejit_communicator* communicator);

/// @}
/// @name Calls
/// @{

/// An op with values for its arguments. They stay set, so a loop sets only those that change.
typedef struct fusejit_call fusejit_call;

/// Makes a call of `op` on `engine`, with no argument set.
fusejit_status fusejit_call_create(const fusejit_engine* engine, const fusejit_op* op,
                                   fusejit_call** call);

/// Frees a call, without waiting for its kernels. NULL is ignored.
void fusejit_call_destroy(fusejit_call* call);

/// Sets an input or an output, or unsets it if `tensor` is NULL. The struct, its shape and its
/// strides are copied. An optional output is computed only if it is set.
fusejit_status fusejit_call_set_tensor(fusejit_call* call, const char* name,
                                       const fusejit_tensor* tensor);

/// Sets an option that is an integer.
fusejit_status fusejit_call_set_int(fusejit_call* call, const char* name, int64_t value);

/// Sets an option that is a float.
fusejit_status fusejit_call_set_float(fusejit_call* call, const char* name, float value);

/// Sets an option that is a flag.
fusejit_status fusejit_call_set_bool(fusejit_call* call, const char* name, bool value);

/// Sets an option that is a type. Until then, a tensor that has this type sets it.
fusejit_status fusejit_call_set_dtype(fusejit_call* call, const char* name, fusejit_dtype value);

/// Sets an option that is an activation, such as "silu".
fusejit_status fusejit_call_set_activation(fusejit_call* call, const char* name, const char* value);

/// Sets an option that is a communicator. The call then runs on that one's engine.
fusejit_status fusejit_call_set_communicator(fusejit_call* call, const char* name,
                                             const fusejit_communicator* value);

/// Describes a contiguous tensor that suits the output `name`, from the inputs and options. It
/// needs no GPU, and the inputs' `data` may be NULL. The result's `data` is NULL. Its shape and
/// strides belong to the call, and last until it is asked for that output again.
fusejit_status fusejit_call_describe_output(fusejit_call* call, const char* name,
                                            fusejit_tensor* output);

/// Gives the bytes of workspace that the call needs, which depend on the outputs too. It needs no
/// GPU. A tensor whose `data` is NULL stands for one that is aligned as cudaMalloc's are.
fusejit_status fusejit_call_workspace_size(const fusejit_call* call, size_t* bytes);

/// Checks the arguments and launches the op on a `cudaStream_t`, where NULL is the legacy default
/// stream. Once its kernels are loaded, it neither allocates nor waits.
///
/// `workspace` is device memory that the op may scribble on, aligned to 16 bytes. It may be NULL if
/// none is needed. Runs that may overlap in time need one each.
fusejit_status fusejit_call_run(const fusejit_call* call, void* stream, void* workspace,
                                size_t workspace_bytes);

/// @}
/// @name Your own kernels
/// @{

/// CUDA C++ text, with its compile-time parameters and its options. A parameter is declared ahead
/// of the text, as a constant or a type alias. Setting one again replaces it.
typedef struct fusejit_source fusejit_source;

/// Makes a source from text. `name` is what messages call it, and NULL stands for "kernel.cu".
fusejit_status fusejit_source_create(const char* text, const char* name, fusejit_source** source);

/// Makes a source from a file, which is read now. Its quoted includes are looked up beside it.
fusejit_status fusejit_source_from_file(const char* path, fusejit_source** source);

/// Frees a source. Its kernels stay usable. NULL is ignored.
void fusejit_source_destroy(fusejit_source* source);

/// Sets a parameter to an `int`, or to a `long long` if it does not fit.
fusejit_status fusejit_source_set_int(fusejit_source* source, const char* name, int64_t value);

/// Sets a parameter to a `float`.
fusejit_status fusejit_source_set_float(fusejit_source* source, const char* name, float value);

/// Sets a parameter to a `double`.
fusejit_status fusejit_source_set_double(fusejit_source* source, const char* name, double value);

/// Sets a parameter to a `bool`.
fusejit_status fusejit_source_set_bool(fusejit_source* source, const char* name, bool value);

/// Sets a parameter to a type.
fusejit_status fusejit_source_set_dtype(fusejit_source* source, const char* name,
                                        fusejit_dtype value);

/// Sets a parameter to a string.
fusejit_status fusejit_source_set_string(fusejit_source* source, const char* name,
                                         const char* value);

/// Adds an option for NVRTC, such as "--use_fast_math".
fusejit_status fusejit_source_add_flag(fusejit_source* source, const char* flag);

/// Adds a folder to search for the source's headers.
fusejit_status fusejit_source_add_include_dir(fusejit_source* source, const char* path);

/// Gives a header as text, by the name that the source includes.
fusejit_status fusejit_source_add_header(fusejit_source* source, const char* name,
                                         const char* text);

/// Sets whether to compile for the architecture-specific target, such as sm_90a, as wgmma needs.
fusejit_status fusejit_source_set_arch_specific(fusejit_source* source, bool value);

/// One of your kernels with its parameters fixed, for any thread and device.
typedef struct fusejit_kernel fusejit_kernel;

/// Specializes a kernel. `entry` names a `__global__` function, or an instance of a template such
/// as "scale<T, N>". Headers are read now, and it is compiled on first use. Keep the result.
fusejit_status fusejit_kernel_create(const fusejit_engine* engine, const fusejit_source* source,
                                     const char* entry, fusejit_kernel** kernel);

/// Frees a kernel, without waiting for its launches. NULL is ignored.
void fusejit_kernel_destroy(fusejit_kernel* kernel);

/// A compiled kernel. Its strings last until this thread asks for another.
typedef struct fusejit_kernel_info {
  const char* id;        ///< As `fusejit cache` shows it.
  const char* symbol;    ///< As profilers show it.
  const char* log;       ///< The compiler's warnings.
  int32_t registers;     ///< For each thread.
  int32_t shared_bytes;  ///< Static shared memory for each block.
  int32_t local_bytes;   ///< Each thread's stack frame.
  int32_t spill_bytes;   ///< Each thread's stores of spilled registers.
} fusejit_kernel_info;

/// Fetches or compiles a kernel for an architecture such as "sm_90". It needs no GPU. `info` may be
/// NULL.
fusejit_status fusejit_kernel_compile(const fusejit_kernel* kernel, const char* arch,
                                      fusejit_kernel_info* info);

/// Does now all that the first launch on `device` would do, except launch. `info` may be NULL.
fusejit_status fusejit_kernel_preload(const fusejit_kernel* kernel, int32_t device,
                                      fusejit_kernel_info* info);

/// How a kernel is launched. Start from fusejit_launch_defaults().
typedef struct fusejit_launch_config {
  int64_t grid[3];      ///< In blocks. A grid with no blocks launches nothing.
  int64_t block[3];     ///< In threads.
  int64_t cluster[3];   ///< In blocks. More than one needs sm_90 or later.
  size_t shared_bytes;  ///< Dynamic shared memory, up to the device's limit.
  void* stream;         ///< A `cudaStream_t`. NULL is the legacy default stream.
  int32_t device;       ///< Tensors among the arguments replace #FUSEJIT_CURRENT_DEVICE by theirs.

  /// 1 to keep all blocks on the GPU at once, 0 not to, and -1 to if the code can sync its grid.
  int32_t cooperative;

  /// Lets the kernel start before the previous one ends, if its code waits for that one.
  bool dependent_launch;
} fusejit_launch_config;

/// One thread on the legacy default stream and the current device, with `cooperative` at -1.
fusejit_launch_config fusejit_launch_defaults(void);

/// What a kernel's argument is, so that it can be checked against the kernel's parameter.
enum fusejit_value_kind {
  FUSEJIT_VALUE_BYTES = 0,    ///< Such as a struct. It fits any parameter of its size.
  FUSEJIT_VALUE_POINTER = 1,  ///< An address on the device.
  FUSEJIT_VALUE_INTEGER = 2,  ///< Or a bool.
  FUSEJIT_VALUE_FLOAT = 3,    ///< Or a double.

  /// A contiguous fusejit_tensor, for a pointer to its type. The kernel gets only its address.
  FUSEJIT_VALUE_TENSOR = 4
};

/// One of a kernel's arguments.
typedef struct fusejit_value {
  int32_t kind;         ///< A #fusejit_value_kind.
  const void* address;  ///< Where the value is, on the host.
  size_t size;          ///< Its size in bytes, which for a tensor is `sizeof(fusejit_tensor)`.
} fusejit_value;

/// Launches a kernel, after fetching or compiling it on first use. The arguments' number, sizes and
/// kinds must match its parameters. `arguments` may be NULL if `count` is 0.
fusejit_status fusejit_kernel_launch(const fusejit_kernel* kernel,
                                     const fusejit_launch_config* config,
                                     const fusejit_value* arguments, size_t count);

/// @}

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-use-using)

#endif
