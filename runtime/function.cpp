#include "runtime/function.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

constexpr std::size_t default_shared_limit = 48 << 10;
constexpr std::int64_t portable_cluster_limit = 8;
constexpr std::size_t max_parameters = 512;

/// Splits "float*, pair<int, int>" at the commas that are not inside brackets.
std::vector<std::string> parameter_types(std::string_view signature) {
  std::vector<std::string> types(signature.empty() ? 0 : 1);
  int depth = 0;
  for (const char c : signature) {
    depth += static_cast<int>(c == '<' || c == '(') - static_cast<int>(c == '>' || c == ')');
    if (c == ',' && depth == 0) {
      types.emplace_back();
    } else if (c != ' ' || !types.back().empty()) {
      types.back() += c;
    }
  }
  return types;
}

Argument::Kind kind_of(std::string_view type) {
  if (type.ends_with('*')) return Argument::Kind::pointer;
  if (type == "float" || type == "double") return Argument::Kind::floating;
  const auto is_integer_word = [](const std::string& word) {
    return contains(" bool char short int long signed unsigned ", ' ' + word + ' ');
  };
  const bool integer = !type.empty() && std::ranges::all_of(split(type, " "), is_integer_word);
  return integer ? Argument::Kind::integer : Argument::Kind::other;
}

bool fits(const Argument& argument, std::size_t size, Argument::Kind kind) {
  using enum Argument::Kind;
  // A CUdeviceptr is an integer, so an integer of the right size may stand for a pointer.
  return argument.size == size && (argument.kind == kind || argument.kind == other ||
                                   kind == other || (kind == pointer && argument.kind == integer));
}

std::string to_text(const Dim3& extent) {
  return formatted("({}, {}, {})", extent.x, extent.y, extent.z);
}

[[noreturn]] void reject_extent(const std::string& name, const char* what, const Dim3& extent,
                                int least, Dim3 most) {
  reject("{}: the {} is {}; each extent must be from {} up to {}", name, what, to_text(extent),
         least, to_text(most));
}

void check_geometry(const std::string& name, const LaunchConfig& config) {
  const auto check = [&](const char* what, const Dim3& extent, int least, int x, int y, int z) {
    const auto fits = [least](std::int64_t value, int most) {
      return value >= least && value <= most;
    };
    if (!fits(extent.x, x) || !fits(extent.y, y) || !fits(extent.z, z))
      reject_extent(name, what, extent, least, {x, y, z});
  };
  check("grid", config.grid, 0, INT32_MAX, 65535, 65535);
  check("block", config.block, 1, 1024, 1024, 64);
  check("cluster", config.cluster, 1, 16, 16, 16);
}

unsigned narrow(std::int64_t checked) { return static_cast<unsigned>(checked); }

}  // namespace

KernelInfo info_of(const Entry& entry) {
  return {hex(entry.key.id()), entry.binary.symbol, entry.binary.resources, entry.binary.log};
}

const Function& Function::load(const DeviceScope& scope, const Entry& entry) {
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<Digest, std::uint64_t>, const Function*>;

  const std::scoped_lock lock(mutex);
  const Function*& function = loaded[{entry.key.id(), checksum(entry.binary.cubin)}];
  if (function == nullptr) function = new Function(scope, entry);
  return *function;
}

Function::Function(const DeviceScope& scope, const Entry& entry)
    : name_(entry.key["name"]),
      signature_(entry.binary.signature),
      info_(info_of(entry)),
      waits_(entry.binary.waits) {
  const Driver& driver = scope.driver();
  CUlibrary library = nullptr;
  CUresult result = driver.load_library(&library, entry.binary.cubin.data(), nullptr, nullptr, 0,
                                        nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS)
    result = driver.library_kernel(&kernel_, library, info_.symbol.c_str());
  if (result != CUDA_SUCCESS) {
    fail(ErrorKind::driver, "cannot load {}, built for {} by {}, on {}: {}", name_,
         entry.key["arch"], entry.binary.compiler.name(), scope.device().name,
         driver.explain(result));
  }

  // The driver knows the sizes, and answers "invalid value" past the last parameter.
  for (std::size_t offset = 0, size = 0; result == CUDA_SUCCESS;) {
    result = driver.kernel_parameter(kernel_, parameters_.size(), &offset, &size);
    if (result == CUDA_SUCCESS) parameters_.push_back({size, Argument::Kind::other, "a parameter"});
  }
  if (result != CUDA_ERROR_INVALID_VALUE) driver.check(result, "read the kernel's parameters");
  if (parameters_.size() > max_parameters) {
    reject("{} has over {} parameters; gather them in a struct", name_, max_parameters);
  }
  const std::vector<std::string> types = parameter_types(signature_);
  for (std::size_t i = 0; i < types.size() && types.size() == parameters_.size(); ++i) {
    parameters_[i] = {parameters_[i].size, kind_of(types[i]), types[i]};
  }
}

CUfunction Function::in_context(const DeviceScope& scope) const {
  const Instance* first = instances_.load(std::memory_order_acquire);
  for (const Instance* instance = first; instance != nullptr; instance = instance->next) {
    if (instance->context_id == scope.context_id()) [[likely]]
      return instance->function;
  }
  CUfunction function = nullptr;
  scope.driver().check(scope.driver().kernel_function(&function, kernel_),
                       "load the kernel onto the device");
  auto* added = new Instance{scope.context_id(), function, first};
  while (!instances_.compare_exchange_weak(added->next, added)) {
  }
  return function;
}

void Function::check_arguments(std::span<const Argument> arguments) const {
  if (arguments.size() != parameters_.size()) {
    reject("{}({}) takes {} argument(s), but was given {}", name_, signature_, parameters_.size(),
           arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    if (fits(arguments[i], parameter.size, parameter.kind)) continue;
    constexpr std::array kinds{"a value", "a pointer", "an integer", "a floating-point number"};
    reject("{}({}): argument {} is {} of {} bytes, but the kernel takes {} of {} bytes", name_,
           signature_, i + 1, kinds.at(static_cast<std::size_t>(arguments[i].kind)),
           arguments[i].size, parameter.type, parameter.size);
  }
}

void Function::opt_in(const DeviceScope& scope, CUfunction_attribute attribute, int value,
                      DeviceSet& done) const {
  const std::uint64_t bit = std::uint64_t{1} << scope.device().ordinal;
  if ((done & bit) != 0) return;
  const Driver& driver = scope.driver();
  driver.check(driver.set_kernel_attribute(attribute, value, kernel_, scope.device().handle),
               "raise the kernel's launch limits");
  done |= bit;
}

void Function::allow_shared_bytes(const DeviceScope& scope, std::size_t bytes) const {
  const int fixed = info_.resources.shared_bytes;
  const int most = scope.device().max_shared_bytes - fixed;
  if (bytes > static_cast<std::size_t>(most)) {
    reject("{}: shared_bytes is {}, but {} allows this kernel at most {}", name_, bytes,
           scope.device().name, most);
  }
  // Always to the limit, so that threads which want different amounts cannot undo each other.
  if (bytes + static_cast<std::size_t>(fixed) > default_shared_limit) {
    opt_in(scope, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most, large_shared_);
  }
}

void Function::launch(const DeviceScope& scope, const LaunchConfig& config,
                      std::span<const Argument> arguments) const {
  check_arguments(arguments);
  check_geometry(name_, config);
  const auto& [grid, block, cluster] = std::tie(config.grid, config.block, config.cluster);
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (config.shared_bytes > 0) allow_shared_bytes(scope, config.shared_bytes);

  std::array<CUlaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (config.dependent_launch && waits_) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (const std::int64_t blocks = cluster.x * cluster.y * cluster.z; blocks > 1) {
    if (scope.device().arch.number < 90) {
      reject("{}: clusters need sm_90 or later, and {} is {}", name_, scope.device().name,
             scope.device().arch.name());
    }
    if (blocks > portable_cluster_limit) {
      opt_in(scope, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, large_cluster_);
    }
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {narrow(cluster.x), narrow(cluster.y),
                                            narrow(cluster.z)};
  }

  std::array<void*, max_parameters> addresses;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    addresses[i] = const_cast<void*>(arguments[i].address);
  }
  const CUlaunchConfig launch{.gridDimX = narrow(grid.x),
                              .gridDimY = narrow(grid.y),
                              .gridDimZ = narrow(grid.z),
                              .blockDimX = narrow(block.x),
                              .blockDimY = narrow(block.y),
                              .blockDimZ = narrow(block.z),
                              .sharedMemBytes = static_cast<unsigned>(config.shared_bytes),
                              .hStream = config.stream,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  const CUresult result =
      scope.driver().launch(&launch, in_context(scope), addresses.data(), nullptr);
  if (result != CUDA_SUCCESS) {
    fail(ErrorKind::driver,
         "cannot launch {} with grid {}, block {}, cluster {}, {} shared bytes and {} registers a "
         "thread: {}",
         name_, to_text(grid), to_text(block), to_text(cluster), config.shared_bytes,
         info_.resources.registers, scope.driver().explain(result));
  }
}

void Function::preload(const DeviceScope& scope) const {
  const Driver& driver = scope.driver();
  driver.check(driver.load_function(in_context(scope)), "load the kernel onto the device");
}

}  // namespace fusejit
