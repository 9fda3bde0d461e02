"""An extension that uses much of torch's C++ interface, for our headers and for torch's."""

UNARY = """abs ceil cos erf exp expm1 floor log log1p log2 neg reciprocal relu round rsqrt sigmoid
    sign sin sqrt square tan tanh""".split()
PLAIN = """sum mean var std prod max min all any norm squeeze t detach isnan isinf logical_not
    nonzero""".split()
BINARY = "add sub mul div pow remainder clamp_min clamp_max eq ne lt le gt ge".split()

# Each line is an expression over the tensors a and b, and an undefined one, none.
EXPRESSIONS = r"""
a.sizes()
a.strides()
str(a.size(-1), a.stride(0), a.dim(), a.numel(), a.storage_offset(), a.is_contiguous())
a.size(2)
a.stride(-3)
a.sizes().slice(1).vec().size()
a.sizes() == b.sizes()
str(a.scalar_type(), a.dtype(), a.element_size(), a.nbytes(), a.is_floating_point())
str(a.device(), a.is_cuda(), a.is_cpu(), int(a.get_device()), a.type().is_cuda())
str(a.requires_grad(), a.dtype() == kFloat32, a.is_same(a.contiguous()), a.is_same(b))
a.options().dtype(kInt).dtype()
a.view({1, 2, 2, 4}).is_contiguous(MemoryFormat::ChannelsLast)
str(a.is_non_overlapping_and_dense(), a.slice(0, 0, 4, 2).is_non_overlapping_and_dense())
int(a.reshape({1, 2, 2, 4}).permute({0, 3, 1, 2}).slice(2, 0, 1).suggest_memory_format())
int(a.reshape({1, 2, 1, 2, 4}).permute({0, 4, 1, 2, 3}).suggest_memory_format())
int(a.reshape({4, 4, 1, 1}).suggest_memory_format()) + int(a.suggest_memory_format())
at::globalContext().deterministicAlgorithms()
torch::nn::functional::pad(a, torch::nn::functional::PadFuncOptions({1, 2}))
torch::nn::functional::pad(a, torch::nn::functional::PadFuncOptions({1, 2, 3}))
str(none.defined(), none.numel(), none.dim(), none.is_cuda())
none.sizes()
none.size(0)
none.is_contiguous()
none.device()
none.data_ptr<float>()
none.data_ptr()
none.exp()
none
a.data_ptr<float>() == a.data_ptr()
a.data_ptr<at::Half>() == a.const_data_ptr()
a.data_ptr<int64_t>() != nullptr
a.data_ptr<int>() != nullptr
a.numel() ? a.accessor<float, 2>()[1][2] : 0
a.accessor<float, 3>().size(0)
a.numel() ? a.packed_accessor32<float, 2>()[2][1] : 0
a.packed_accessor64<int64_t, 2>().stride(1)
a.item<float>()
a.sum().item<double>()
a.sum().item<int>()
(a.sum() * 1000).item<int8_t>()
a.max().item().toDouble()
torch::zeros({2, 3})
torch::zeros(3, a.options())
torch::zeros({}, a.dtype())
torch::ones(a.sizes(), torch::dtype(kHalf).device(kCPU))
torch::empty({2, 3, 4, 5}, a.options().memory_format(MemoryFormat::ChannelsLast)).zero_()
torch::empty({-1})
torch::empty_like(a).fill_(3)
torch::empty_strided({2, 3}, {1, 2}, a.options()).zero_()
torch::zeros_like(a, kLong)
torch::zeros_like(a, a.options(), MemoryFormat::Contiguous)
torch::ones_like(a)
torch::full({2}, 3)
torch::full({2}, 3.5)
torch::full({2}, true)
torch::full({2}, 1e10, a.options())
torch::full_like(a, 2.5)
torch::zeros({2}, torch::requires_grad())
at::zeros({2}, a.options().requires_grad(true))
torch::eye(3, a.options())
torch::arange(5)
torch::arange(1, 2.5, 0.5)
torch::arange(1, 4, a.options())
torch::rand({3})
torch::randn_like(a)
torch::tensor({1, 2, 3})
torch::tensor({1.5, 2.5})
torch::tensor({1.5f, 2.5f}, a.options())
torch::tensor(0.1, kDouble)
torch::tensor({7})
torch::tensor({{1.0, 2.0, 3.0}})
torch::tensor({{1}, {2}}, a.options())
torch::tensor({a.size(0), a.numel()})
torch::full({1}, SIZE_MAX, kDouble)
torch::full({1, 2, 3, 4}, 1, a.options().memory_format(MemoryFormat::ChannelsLast))
torch::randn({1, 2, 3, 4}, a.options().memory_format(MemoryFormat::ChannelsLast))
torch::full({1}, SIZE_MAX, kLong)
torch::zeros({2, 3, 4, 5}, a.options().memory_format(MemoryFormat::ChannelsLast))
a.new_zeros({2})
a.new_full({2}, 7, kInt)
a.new_ones({1, 2})
a.new_empty({2, 3, 4, 5}, MemoryFormat::ChannelsLast).zero_()
a.new_empty({2}, torch::requires_grad()).zero_()
a.new_zeros({2}, torch::requires_grad())
at::empty({2}, torch::requires_grad()).sizes()
at::zeros_like(a, torch::requires_grad())
torch::zeros_like(a, torch::requires_grad())
torch::ones_like(a, MemoryFormat::Contiguous)
torch::ones_like(a, MemoryFormat::Contiguous, MemoryFormat::Preserve)
torch::full_like(a, 2, torch::dtype(kDouble).requires_grad(true), MemoryFormat::Contiguous)
torch::tensor({1.5}, torch::requires_grad())
torch::zeros({2}, "meta").device()
a.to(torch::requires_grad())
a.to(MemoryFormat::Contiguous, false, true)
a.to(torch::dtype(kDouble).pinned_memory(true))
a.to(kHalf)
a.to(b)
a.to(kCPU, kDouble)
a.to(a.options(), false, true).is_same(a)
a.to(a.scalar_type()).is_same(a)
a.toType(kInt)
a.type_as(b)
a.cpu()
a.contiguous()
a.clone()
a.view({-1})
a.view({2, 8})
a.view(kInt16)
a.reshape({8, -1})
a.view_as(b)
a.reshape_as(b)
a.expand({2, -1, -1})
a[0].expand_as(b)
a.repeat({2, 1})
a.permute({1, 0})
a.transpose(0, -1)
a.flip({0})
a.flatten()
a.unsqueeze(1).squeeze(1)
a.select(1, 2)
a.narrow(0, 1, 2)
a.slice(1, 1, -1)
a.slice(0, c10::nullopt, 3, 2)
a.as_strided({2, 2}, {1, 2})
a[-1][2]
a[4]
a.index({Slice(1, None), 0})
a.index({"...", None, Slice(None, None, 2)})
a.index({a > 0})
a.index_put_({0, Slice()}, 5)
a.index_put_({Ellipsis, 1}, b[0])
(a[0] = b[1], a)
(a[1][1] = 9, a)
a.index_select(0, torch::arange(2))
a.gather(1, torch::zeros({4, 1}, kLong))
a.chunk(2, 1)
a.split(3)
a.unbind()
a.tril(1) + a.triu()
a.sum(1)
a.sum({1, 0}, true)
a.sum(kDouble)
torch::sum(a, -1, false, kDouble)
a.mean(0)
a.mean({1}, true)
a.var(1)
a.var(false)
a.var({1}, false, true)
a.var(1, false)
a.std(0)
a.std({0}, true)
a.amax(1)
a.amin()
a.logsumexp(1, true)
a.argmax()
a.argmin(1, true)
a.max(b)
a.max(1)
torch::min(a, 0, true)
a.sort()
a.sort(0, true)
a.sort(true, 0, true)
a.topk(2)
a.cumsum(1)
a.cumprod(0)
a.softmax(-1)
torch::log_softmax(a, 0)
a.maximum(b) - a.minimum(b)
a.clamp(0)
a.clamp(-1, 1)
torch::clamp(a, c10::nullopt, 0.5)
a.clamp_(0, 1)
a.masked_fill(b > 0, 2)
a.masked_fill_(b > 0, 2)
a.add(b, 2)
a.sub_(1, 3)
a.copy_(b)
a.resize_({2, 2}).zero_()
(a.unsqueeze_(0), a.sizes())
(Tensor(a).transpose_(0, 1), a.strides())
torch::matmul(a, b)
a.mm(b.t())
a.unsqueeze(0).bmm(b.unsqueeze(0))
a.mv(b[0])
a[0].dot(b[0])
torch::addmm(a, a, b, 2, 3)
a.addmm_(b, b, 2, 3)
torch::mm_out(a, b, b)
torch::matmul_out(a, b, b[0])
torch::addmm_out(a, b, b, b, 0.5)
(none = a.new_empty({0}), torch::bmm_out(none, a.unsqueeze(0), b.unsqueeze(0)), none.sizes())
a[0].outer(b[0])
a.diag(1)
a.roll(1) + a.roll({1, 2}, {1, 0})
a.argsort(0, true)
at::argsort(a, true, -1)
a.round().argsort(true)
a.argsort(false, 0, true)
a.unfold(1, 2, 1)
a.masked_select(b > 0)
a.scatter_add(1, torch::zeros({4, 2}, kLong), b)
a.scatter_add_(1, torch::zeros({4, 2}, kLong), b)
a.index_add_(0, torch::zeros({4}, kLong), b)
torch::embedding(a, torch::arange(3))
torch::norm(a, 2, {1}, true)
torch::norm(a, c10::nullopt, {1})
torch::instance_norm(a.unsqueeze(0), b[0], {}, {}, {}, true, 0.1, 1e-5, false)
torch::selu(a) + torch::elu(a, 2) + torch::hardtanh(a) + torch::hardswish(a) + torch::hardsigmoid(a)
torch::relu_(a)
torch::tensor(std::vector<int>{1, 2})
torch::tensor(std::vector<double>{0.1, 2}, a.options())
torch::tensor(std::vector<int64_t>{})
[] { float x[6] = {}; return torch::from_blob(x, {2, 3}).add_(2).sum().item<float>() + x[5]; }()
[] { int x[2] = {3, 4}; return torch::from_blob(x, {2}, kInt).clone(); }()
torch::from_blob(blob, {2, 3}, torch::requires_grad())
at::from_blob(blob, {2, 3}, torch::requires_grad())
torch::from_blob(blob, {2}, torch::dtype(kInt).requires_grad(true))
torch::from_blob(blob, {1, 2, 3, 2}, MemoryFormat::ChannelsLast)
torch::from_blob(blob, {2}, torch::dtype(kInt).pinned_memory(true))
torch::from_blob(blob, {2}, torch::Device(kCPU, 0))
torch::from_blob(blob, {2}, torch::kCUDA)
torch::from_blob(blob, {2}, torch::kMeta).sizes()
torch::from_blob(blob, {-2})
str(a.sizes().vec())
str(a, a.options()).empty()
torch::linear(a, b)
torch::linear(a, b, b[0])
torch::linear(a, b, none)
torch::einsum("ij,jk->ki", {a, b})
torch::cat({a, b}, 1)
torch::stack({a, b})
torch::where(a > 0, a, b)
torch::constant_pad_nd(a, {1, 2}, 3)
torch::conv1d(a.unsqueeze(0), b.unsqueeze(2), {}, 2, 1)
torch::conv2d(a.reshape({1, 1, 4, 4}), b.reshape({4, 1, 2, 2}), b[0], {1, 2}, {1, 0})
torch::conv_transpose2d(a.reshape({1, 4, 2, 2}), b.reshape({4, 1, 2, 2}), none, 2, 1, 1, 2)
torch::convolution(a.unsqueeze(0), b.unsqueeze(2), c10::nullopt, {1}, {0}, {1}, true, {0}, 1)
torch::max_pool2d(a.unsqueeze(0), 2)
torch::avg_pool1d(a, 3, 2, 1, true, false)
torch::avg_pool2d(a.unsqueeze(0), {2, 2})
torch::adaptive_avg_pool2d(a.unsqueeze(0), {1, 2})
torch::layer_norm(a, {4}, b[0], b[1], 1e-3)
torch::group_norm(a, 2)
torch::batch_norm(a, {}, {}, {}, {}, true, 0.1, 1e-5, true)
torch::dropout(a, 0.5, true)
torch::gelu(a) + torch::gelu(a, "tanh")
torch::silu(a) + torch::mish(a) + torch::leaky_relu(a) + torch::softplus(a, 2)
(a + b) * 2 - a / 3
2 + a
2.7 - a
0.1 * a
1.1 / a
(a += b, a *= 2, a -= 1)
a /= 2
-a
(1 < a) == (a >= b)
[&] { NoGradGuard guard; return a * 2; }()
[&] { TORCH_CHECK(a.dim() == 3, "has ", a.sizes()); return 0; }()
[&] { TORCH_CHECK_VALUE(false, "v"); return 0; }()
[&] { TORCH_CHECK_INDEX(false, "i"); return 0; }()
[&] { TORCH_CHECK_TYPE(false, "t"); return 0; }()
[&] { TORCH_CHECK_EQ(a.dim(), 2) << "more " << 1; return 0; }()
[&] { AT_ASSERTM(false, "m"); return 0; }()
[&] { TORCH_INTERNAL_ASSERT(false); return 0; }()
[&] { TORCH_WARN("about ", 3); return 0; }()
[&] { try { a.view({5}); } catch (const c10::Error&) { return 1; } return 0; }()
std::vector<int>().at(1)
std::stoi("x")
AT_DISPATCH_FLOATING_TYPES(a.scalar_type(), "f", [&] { return sizeof(scalar_t); })
AT_DISPATCH_FLOATING_TYPES_AND_HALF(a.scalar_type(), "f", ([&] { return sizeof(scalar_t); }))
AT_DISPATCH_INTEGRAL_TYPES(a.scalar_type(), "f", [&] { return sizeof(scalar_t); })
AT_DISPATCH_ALL_TYPES_AND2(kHalf, kBFloat16, a.scalar_type(), "", [&] { return sq<scalar_t>(a); })
promotions<at::Half>()
promotions<at::BFloat16>()
limits<at::Half>() + limits<at::BFloat16>()
limits<at::Float8_e4m3fn>() + limits<at::Float8_e5m2>()
str(sizeof(at::opmath_type<at::Half>), sizeof(at::acc_type<float, false>))
sizeof(at::acc_type<int, true>)
str(sizeof(abs(1.5f)), abs(-1.5), sizeof(sqrt(2.0f)), sizeof(pow(2.0f, 2)), __cplusplus)
"""

PREAMBLE = r"""
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
using namespace torch::indexing;
using c10::str, torch::Tensor, torch::MemoryFormat, torch::NoGradGuard;
using torch::kCPU, torch::kHalf, torch::kBFloat16, torch::kFloat32, torch::kDouble;
using torch::kInt16, torch::kInt, torch::kLong;

float blob[12] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};

using Shown = std::pair<std::string, std::vector<Tensor>>;
template <class T> Shown show(const T& value) { return {str(value), {}}; }
Shown show(const Tensor& tensor) { return {"", {tensor}}; }
Shown show(const std::vector<Tensor>& tensors) { return {"", tensors}; }
Shown show(const std::tuple<Tensor, Tensor>& t) { return {"", {std::get<0>(t), std::get<1>(t)}}; }

template <class T> double sq(const Tensor& a) {
  return a.numel() ? *a.data_ptr<T>() * *a.data_ptr<T>() : T(0);
}

template <class... T> std::string typed(T... value) {
  return (str(sizeof(T), ':', double(value), ' ') + ...);
}

template <class T> std::string promotions() {
  T x = 1.337f, y = 700.7;
  float sum = 0.1f;
  sum += x;
  y *= x;
  return typed(x + y, x * 2.1f, 2.1 / x, x - 2049, int64_t(4099) * x, -x, sum, y, x < y, x == 1,
               std::exp(x), std::abs(x), std::sqrt(x), std::max(x, y), exp(x), fabs(x),
               std::pow(x, y), std::isnan(x), std::tanh(x), std::fmax(x, y));
}

template <class T> std::string limits() {
  using L = std::numeric_limits<T>;
  return str(+L::min().x, ' ', +L::max().x, ' ', +L::lowest().x, ' ', +L::epsilon().x, ' ',
             +L::denorm_min().x, ' ', L::digits, L::has_infinity, ' ');
}

template <class T> Tensor narrowed(Tensor x) {
  Tensor out = torch::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) out.data_ptr<float>()[i] = T(x.data_ptr<float>()[i]);
  return out;
}
"""

BINDINGS = r"""
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "text";
  m.attr("version") = 3;
  m.def("evaluate", &evaluate);
  m.def("evaluate_wrapped", torch::wrap_pybind_function(evaluate));
  m.def("half", narrowed<at::Half>).def("bfloat16", narrowed<at::BFloat16>);
  m.def("e4m3", narrowed<at::Float8_e4m3fn>).def("e5m2", narrowed<at::Float8_e5m2>);

  m.def("take_bool", [](bool x) { return x; });
  m.def("take_int", [](int x) { return x; });
  m.def("take_size", [](size_t x) { return x; });
  m.def("take_float", [](float x) { return x; });
  m.def("take_string", [](const std::string& x) { return x; });
  m.def("take_tensor", [](const Tensor& x) { return x; });
  m.def("take_optional", [](c10::optional<Tensor> x) { return x; });
  m.def("take_vector", [](std::vector<int64_t> x) { return x; });
  m.def("take_tensors", [](const std::vector<Tensor>& x) { return x; });
  m.def("take_sizes", [](at::IntArrayRef x) { return x.vec(); });
  m.def("take_tuple", [](std::tuple<int, double> x) { return x; });
  m.def("take_dtype", [](at::ScalarType x) { return x; });
  m.def("take_device", [](at::Device x) { return x; });
  m.def("take_object", [](py::object x) { return py::make_tuple(x, x.is_none(), "text", 1.5); });
  m.def("take_cast", [](const py::object& x) { return x.cast<Tensor>(); });
  m.def("take_attribute", [](py::object x) { return x.attr("real").cast<double>(); });
  m.def("take_items", [](py::tuple x) -> py::object { return x[x.size() / 2]; });
  m.def("take_overloaded", [](double) { return "double"; });
  m.def("take_overloaded", [](int64_t) { return "int"; });
  m.def("take_overloaded", [](Tensor) { return "tensor"; });
  m.def("named", [](int a, double b, std::optional<int> c) { return std::make_tuple(a, b, c); },
        "doc", py::arg("a"), py::arg("b") = 0.5, py::arg("c").none(true) = py::none());
}
"""


def expressions():
    lines = EXPRESSIONS.strip().splitlines()
    lines += [f"a.{name}()" for name in UNARY + PLAIN] + [f"a.{name}_()" for name in UNARY]
    lines += [f"torch::{name}(a)" for name in UNARY + PLAIN]
    lines += [f"a.{name}{form}" for name in BINARY for form in ("(b)", "(2)", "_(b)", "_(1.5)")]
    return lines + [f"at::{name}(a, 0.5)" for name in BINARY]


def source():
    cases = "".join(f"case {n}: return show(({text}));\n" for n, text in enumerate(expressions()))
    body = f"Tensor none;\nswitch (n) {{\n{cases}}}\nreturn {{}};"
    return f"{PREAMBLE}\nShown evaluate(int n, Tensor a, Tensor b) {{\n{body}\n}}\n{BINDINGS}"
