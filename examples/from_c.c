// The C API: runs a built-in op by its name, and then a kernel of your own on the result.
#include <cuda_runtime_api.h>
#include <fusejit/fusejit.h>
#include <stdio.h>
#include <stdlib.h>

enum { rows = 8, width = 4096, count = rows * width };

static const char scale_text[] =
    "template <class T, int N>\n"
    "__global__ void scale(T* x, float factor) {\n"
    "  T* row = x + size_t{blockIdx.x} * N;\n"
    "  for (int i = threadIdx.x; i < N; i += blockDim.x) row[i] = T(float(row[i]) * factor);\n"
    "}\n";

static const fusejit_dtype fp32 = {FUSEJIT_DTYPE_FLOAT, 32, 1};

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(fusejit_status status) {
  if (status != FUSEJIT_OK) fail(fusejit_last_error());
}

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

static size_t bytes_of(const fusejit_tensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int i = 0; i < tensor->ndim; ++i) bytes *= (size_t)tensor->shape[i];
  return bytes;
}

static fusejit_kernel* make_scale(const fusejit_engine* engine) {
  fusejit_source* source = NULL;
  fusejit_kernel* kernel = NULL;
  check(fusejit_source_create(scale_text, "scale.cu", &source));
  check(fusejit_source_set_dtype(source, "T", fp32));
  check(fusejit_source_set_int(source, "N", width));
  check(fusejit_kernel_create(engine, source, "scale<T, N>", &kernel));
  fusejit_source_destroy(source);
  return kernel;
}

// Each row alternates between 7 and -1 times its number, so its root mean square is 5 times that.
static bool run(fusejit_call* norm, const fusejit_kernel* scale, fusejit_tensor x,
                fusejit_tensor out) {
  static float values[count];
  for (int i = 0; i < count; ++i) {
    const int number = i / width + 1;
    values[i] = (float)(i % 2 == 0 ? 7 * number : -number);
  }
  cudaStream_t stream = NULL;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(cudaMalloc(&x.data, bytes_of(&x)));
  check_cuda(cudaMalloc(&out.data, bytes_of(&out)));
  check_cuda(cudaMemcpyAsync(x.data, values, sizeof values, cudaMemcpyHostToDevice, stream));

  void* workspace = NULL;
  size_t workspace_bytes = 0;
  check(fusejit_call_set_tensor(norm, "x", &x));
  check(fusejit_call_set_tensor(norm, "out", &out));
  check(fusejit_call_workspace_size(norm, &workspace_bytes));
  if (workspace_bytes > 0) check_cuda(cudaMalloc(&workspace, workspace_bytes));
  check(fusejit_call_run(norm, stream, workspace, workspace_bytes));

  const float factor = 10;
  const fusejit_value arguments[] = {{FUSEJIT_VALUE_TENSOR, &out, sizeof out},
                                     {FUSEJIT_VALUE_FLOAT, &factor, sizeof factor}};
  fusejit_launch_config config = fusejit_launch_defaults();
  config.grid[0] = rows;
  config.block[0] = 256;
  config.stream = stream;
  check(fusejit_kernel_launch(scale, &config, arguments, 2));

  check_cuda(cudaMemcpyAsync(values, out.data, sizeof values, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
  check_cuda(cudaFree(workspace));
  check_cuda(cudaFree(out.data));
  check_cuda(cudaFree(x.data));
  check_cuda(cudaStreamDestroy(stream));

  bool correct = true;
  for (int i = 0; i < count; ++i) {
    const float error = values[i] - (i % 2 == 0 ? 14.0f : -2.0f);
    correct = correct && error > -1e-4f && error < 1e-4f;
  }
  return correct;
}

int main(void) {
  fusejit_engine* engine = NULL;
  const fusejit_op* op = NULL;
  fusejit_call* norm = NULL;
  check(fusejit_engine_create(NULL, &engine));
  check(fusejit_op_find(engine, "rms_norm", &op));
  check(fusejit_call_create(engine, op, &norm));
  fusejit_kernel* scale = make_scale(engine);

  // The op says what its output is, before there is any memory.
  const int64_t shape[] = {rows, width};
  const fusejit_tensor x = {
      .device_type = FUSEJIT_DEVICE_CUDA, .ndim = 2, .dtype = fp32, .shape = shape};
  fusejit_tensor out;
  check(fusejit_call_set_tensor(norm, "x", &x));
  check(fusejit_call_set_float(norm, "eps", 1e-5f));
  check(fusejit_call_describe_output(norm, "out", &out));

  bool correct = true;
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0) {
    correct = run(norm, scale, x, out);
    printf("rms_norm and scale: result %s\n", correct ? "correct" : "WRONG");
  } else {
    fusejit_kernel_info info;
    check(fusejit_kernel_compile(scale, "sm_90", &info));
    printf("out has %zu bytes, and scale %d registers; there is no GPU, so nothing was launched\n",
           bytes_of(&out), (int)info.registers);
  }

  fusejit_kernel_destroy(scale);
  fusejit_call_destroy(norm);
  fusejit_engine_destroy(engine);
  return correct ? 0 : 1;
}
