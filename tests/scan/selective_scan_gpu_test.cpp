#include "tests/gpu/arrays.hpp"

namespace fusejit::test::selective_scan_tests {
namespace {

struct Case {
  std::size_t batch, channels, length, state = 16, groups = 1;
  DType dtype = DType::bf16;
  bool channel_last = false;
  bool unordered = false;
  unsigned layouts = 0;
};

/// Each step rounds the state, and its decay is off by up to 2^-22. The exponent is rounded too,
/// which the exponential magnifies by the exponent's size. Those errors fade as the state does.
struct Carried {
  void step(double exponent, Bounded added) {
    const double decay = std::exp(exponent);
    errors = (errors + sum.terms * std::abs(exponent) / 2) * decay;
    sum = sum * decay + added;
    errors += sum.terms / 2;
  }
  operator Bounded() const { return {sum.value, sum.terms + errors}; }

  Bounded sum;
  double errors = 0;
};

/// The scan and its gradients in fp64, with softplus and A given as its logarithm.
class Reference {
 public:
  Reference(const Case& c, const Arrays& t) : c_(c) {
    for (const std::string name : {"u", "delta", "A", "B", "C", "D", "z", "bias", "initial"}) {
      in_[name] = t[name];
      exact['d' + name].resize(in_[name].size());
    }
    exact["out"].resize(in_["u"].size());
    exact["last"].resize(in_["initial"].size());
  }

  void run(const Values& dy, const Values& dlast) {
    for (std::size_t row = 0; row < c_.batch * c_.channels; ++row) run_row(row, dy, dlast);
  }

  std::map<std::string, Exact> exact;

 private:
  void run_row(std::size_t row, const Values& dy, const Values& dlast) {
    const std::size_t channel = row % c_.channels, first = row * c_.length;
    const std::size_t group = row / (c_.channels / c_.groups);
    const double *u = in_["u"].data() + first, *z = in_["z"].data() + first,
                 skip = in_["D"][channel];
    Values dt(c_.length);
    Exact y(c_.length), e(c_.length), ddt(c_.length), du(c_.length);
    for (std::size_t t = 0; t < c_.length; ++t) {
      dt[t] = std::log1p(std::exp(in_["delta"][first + t] + in_["bias"][channel]));
      y[t] = skip * u[t];
      e[t] = silu_of(z[t]) * dy[first + t];
      du[t] = e[t] * skip;
    }
    for (std::size_t n = 0; n < c_.state; ++n) {
      const std::size_t own = row * c_.state + n, shared = (group * c_.state + n) * c_.length;
      const double a = -std::exp(in_["A"][channel * c_.state + n]);
      const double *b = in_["B"].data() + shared, *c = in_["C"].data() + shared;
      Bounded *db = exact["dB"].data() + shared, *dc = exact["dC"].data() + shared;
      Bounded& da = exact["dA"][channel * c_.state + n];
      std::vector<Carried> h(c_.length + 1, {in_["initial"][own]});
      for (std::size_t t = 0; t < c_.length; ++t) {
        h[t + 1] = h[t];
        h[t + 1].step(dt[t] * a, dt[t] * u[t] * b[t]);
        y[t] += Bounded(c[t]) * h[t + 1];
      }
      exact["last"][own] = h.back();
      Carried m{dlast[own]};
      for (std::size_t t = c_.length; t-- > 0;) {
        m.sum += e[t] * c[t];
        db[t] += Bounded(dt[t] * u[t]) * m;
        dc[t] += e[t] * h[t + 1];
        du[t] += Bounded(dt[t] * b[t]) * m;
        ddt[t] += Bounded(u[t] * b[t]) * m;
        m.step(dt[t] * a, 0);
        ddt[t] += Bounded(a) * m * h[t];
        da += Bounded(a * dt[t]) * m * h[t];
      }
      exact["dinitial"][own] = m;
    }
    for (std::size_t t = 0; t < c_.length; ++t) {
      exact["out"][first + t] = y[t] * silu_of(z[t]);
      exact["du"][first + t] = du[t];
      exact["dz"][first + t] = y[t] * silu_slope(z[t]) * dy[first + t];
      exact["ddelta"][first + t] = ddt[t] * -std::expm1(-dt[t]);
      exact["dbias"][channel] += exact["ddelta"][first + t];
      exact["dD"][channel] += e[t] * u[t];
    }
  }

  Case c_;
  std::map<std::string, Values> in_;
};

SelectiveScanInputs make_inputs(const Case& c, Arrays& t) {
  const Dims shape{c.batch, c.channels, c.length}, grouped{c.batch, c.groups, c.state, c.length};
  if (c.channel_last) t.prefer_channel_last();
  return {t.input("u", c.dtype, shape),
          t.input("delta", c.dtype, shape),
          t.input("A", DType::fp32, {c.channels, c.state}),
          t.input("B", c.dtype, grouped),
          t.input("C", c.dtype, grouped),
          t.input("D", c.dtype, {c.channels}),
          t.input("z", c.dtype, shape),
          t.input("bias", DType::fp32, {c.channels}, -2),
          t.input("initial", DType::fp32, {c.batch, c.channels, c.state})};
}

void run(const Case& c, const Engine& forward = engine(), const Engine& backward = engine()) {
  INFO(c.batch, "x", c.channels, "x", c.length, ", state ", c.state, ", layouts ", c.layouts);
  Arrays t(c.layouts);
  const SelectiveScanOptions options{
      .delta_softplus = true, .a_is_log = true, .unordered = c.unordered};
  const SelectiveScanInputs inputs = make_inputs(c, t);
  const Dims &shape = inputs.u.shape, &states = inputs.initial_state->shape;
  const Array checkpoints(DType::fp32, selective_scan_checkpoints(inputs));
  selective_scan(forward, nullptr,
                 {t.output("out", c.dtype, shape), t.output("last", DType::fp32, states),
                  checkpoints.tensor()},
                 inputs, options);
  const SelectiveScanGradients gradients{
      t.gradient("u"), t.gradient("delta"), t.gradient("A"),
      t.gradient("B"), t.gradient("C"),     t.gradient("D"),
      t.gradient("z"), t.gradient("bias"),  t.gradient("initial")};
  const Tensor dy = t.input("dy", c.dtype, shape), dlast = t.input("dlast", DType::fp32, states);
  selective_scan_backward(backward, nullptr, gradients, dy, dlast, inputs, checkpoints.tensor(),
                          t.workspace(selective_scan_backward_workspace(inputs, options)), options);
  Reference reference(c, t);
  reference.run(t["dy"], t["dlast"]);
  for (const auto& [name, exact] : reference.exact) check(t, name, exact);
  CHECK(checkpoints.guards_intact());
}

/// The first step of a sequence, as an update takes it.
Tensor first_step(const ConstTensor& sequence) {
  Tensor step{const_cast<void*>(sequence.data), sequence.dtype};
  for (std::size_t dim = 0; dim + 1 < sequence.shape.size(); ++dim) {
    step.shape.push_back(sequence.shape[dim]);
    if (!sequence.strides.empty()) step.strides.push_back(sequence.strides[dim]);
  }
  return step;
}

void run_update(const Case& c, const Engine& with = engine()) {
  INFO(c.batch, "x", c.channels, ", state ", c.state, ", layouts ", c.layouts);
  Arrays t(c.layouts);
  const SelectiveScanInputs in = make_inputs(c, t);
  Reference reference(c, t);
  reference.run(t["u"], t["initial"]);
  const Tensor state{const_cast<void*>(in.initial_state->data), DType::fp32,
                     in.initial_state->shape, in.initial_state->strides};
  selective_state_update(with, nullptr, t.output("out", c.dtype, {c.batch, c.channels}), state,
                         {first_step(in.u), first_step(in.delta), in.A, first_step(in.B),
                          first_step(in.C), in.D, first_step(*in.z), in.delta_bias},
                         {.dt_softplus = true, .a_is_log = true});
  check(t, "out", reference.exact["out"]);
  check(t, "initial", reference.exact["last"]);
}

void run_at_random(std::size_t state, DType dtype) {
  std::mt19937 random(static_cast<unsigned>(state));
  for (unsigned seed = 1; seed <= 20; ++seed) {
    const std::size_t groups = 1 + random() % 2;
    Case c{1 + random() % 2,
           groups * ((1 + random() % 9) << random() % 4),
           1 + random() % (8U << random() % 6),
           state,
           groups,
           dtype,
           random() % 2 == 0,
           random() % 4 == 0,
           seed};
    run(c);
    c.length = 1;
    run_update(c);
  }
}

std::size_t multiprocessors() {
  int count = 0;
  CUDA(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return static_cast<std::size_t>(count);
}

}  // namespace

TEST_CASE("the scans match fp64 in any layout with 16 states") { run_at_random(16, DType::bf16); }
TEST_CASE("the scans match fp64 in any layout with 3 states") { run_at_random(3, DType::fp32); }
TEST_CASE("the scans match fp64 in any layout with 40 states") { run_at_random(40, DType::fp16); }

TEST_CASE("the scans match fp64 with 256 states") {
  for (const DType dtype : {DType::bf16, DType::fp32}) {
    run({2, 20, 45, 256, 2, dtype});
    run_update({5, 20, 1, 256, 2, dtype});
  }
}

TEST_CASE("selective_scan matches fp64 at every width of block") {
  for (const std::size_t state : {8U, 16U}) {
    for (const std::size_t channels : {16U, 32U, 64U, 256U}) {
      Case c{.batch = multiprocessors(), .channels = channels, .length = 67, .state = state};
      run(c);
      c.length = 33;
      c.channel_last = true;
      run(c);
    }
  }
  run_update({19, 4096, 1});
}

TEST_CASE("selective_scan_backward matches fp64 over several segments") {
  for (const bool unordered : {false, true}) {
    run({.batch = 2, .channels = 72, .length = 1001, .unordered = unordered});
    run({.batch = 1,
         .channels = 40,
         .length = 520,
         .state = 40,
         .dtype = DType::fp16,
         .unordered = unordered});
  }
}

TEST_CASE("the scans take empty tensors") {
  for (const Case& c : {Case{0, 8, 5}, Case{2, 0, 5}, Case{2, 8, 0}}) run(c);
  for (const Case& c : {Case{0, 8, 1}, Case{2, 0, 1}}) run_update(c);
}

// Here the tensors end where their allocations do, so compute-sanitizer sees any read past them.
TEST_CASE("selective_scan keeps within its tensors and works in place") {
  for (const std::size_t length : {1U, 2U, 3U, 64U, 1026U, 4099U}) {
    for (const bool last : {false, true}) {
      const std::size_t count = 17 * length;
      const DeviceMemory u(2 * count), z(2 * count), out(2 * count), bc(2 * 16 * length),
          a(4 * 17 * 16);
      const auto at = [&](const DeviceMemory& memory, std::size_t rows = 17) {
        return Tensor{
            memory.as(), DType::bf16, {1, rows, length}, last ? Dims{0, 1, rows} : Dims{}};
      };
      upload(u.as(), DType::bf16, random_values(count, 1));
      upload(z.as(), DType::bf16, random_values(count, 2));
      upload(bc.as(), DType::bf16, random_values(16 * length, 3));
      upload(a.as(), DType::fp32, random_values(17 * 16, 4));
      for (const DeviceMemory* target : {&out, last ? &u : &z}) {
        selective_scan(
            engine(), nullptr, {at(*target)},
            {at(u), at(u), {a.as(), DType::fp32, {17, 16}}, at(bc, 16), at(bc, 16), {}, at(z)},
            {.delta_softplus = true, .a_is_log = true});
      }
      CHECK(download(out.as(), DType::bf16, count) ==
            download((last ? u : z).as(), DType::bf16, count));
    }
  }
}

TEST_CASE("the scans match fp64 on the code for sm_80") {
  const std::string params = " state_size=16 dtype=bf16 delta_softplus=true";
  const Engine forward = engine_as_sm_80("selective_scan" + params);
  const Engine backward = engine_as_sm_80("selective_scan_backward" + params);
  for (const bool other : {false, true})
    run({2, 72, 601, 16, 1, DType::bf16, other, other}, forward, backward);
  run_update({3, 72, 1},
             engine_as_sm_80("selective_state_update state_size=16 dtype=bf16 dt_softplus=true"));
}

}  // namespace fusejit::test::selective_scan_tests
