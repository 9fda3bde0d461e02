// Prints a kernel, as calls of the helpers in templates/fused.
#include <algorithm>
#include <set>

#include "fusion/code.hpp"

namespace fusejit::fusion {

namespace {

using Sink = Body::Sink;

class Printer {
 public:
  Printer(const TiledBody& kernel, Code& code)
      : body_(kernel.body),
        tiling_(kernel.tiling),
        code_(code),
        last_(body_.last_stage()),
        to_hold_(kernel.held_loads()) {}

  void print() { sums() ? print_many_rows() : print_one_row(); }

  void print_prologue() {
    turn_ = "row";
    for (int stage = 0; stage <= last_; ++stage) print_stage(stage);
  }

 private:
  bool sums() const { return tiling_.sums; }

  void print_one_row() {
    code_.line("const auto [row, g, lane] = own_row<Spec>();");
    print_rows(code_, body_, "row");
    code_.line("wait_for_previous_kernel();");
    if (tiling_.block_rows > 1) code_.line("if (row >= arguments.map.rows) return;");
    for (int stage = 0; stage <= last_; ++stage) print_stage(stage);
  }

  void print_many_rows() {
    code_.line("RowWalk<Spec> walk(arguments.walk);");
    code_.line("const int g = walk.group(), lane = walk.lane();");
    for (const Sink& sink : body_.sinks) {
      if (sink.kind != Sink::Kind::sum_over_rows) continue;
      code_.line("float {}[{}][{}] = {{}};", name_of(sink), steps(sink.loop), pack(sink.loop));
    }
    if (tiling_.cluster > 1) code_.line("open_mailboxes<Spec>();");
    code_.block("for (; walk.has_lap(); walk.next_lap())", [&] {
      print_rows(code_, body_, "walk.start_lap()");
      code_.line("wait_for_previous_kernel();");
      code_.line("release_next_kernel();");
      code_.block("for (; walk.goes_on(); walk.advance())", [&] {
        for (int stage = 0; stage <= last_; ++stage) print_stage(stage);
        code_.line("if (!walk.has_next_row()) continue;");
        for (int tensor = 0; tensor < std::ssize(body_.tensors); ++tensor)
          code_.line("row{0} = next_row(row{0}, arguments.tensors[{0}]);", tensor);
      });
    });
    code_.line("");
    print_rows(code_, body_, "walk.run_start()");
    for (const Sink& sink : body_.sinks) {
      if (sink.kind != Sink::Kind::sum_over_rows) continue;
      each_step(sink.loop, [&] {
        code_.line(
            "write_sums<Spec>({0}[s], t < {1} ? {2} : -1, row{3}, "
            "walk.partials(arguments.tensors[{3}], "
            "{4}), walk.busy_rows());",
            name_of(sink), body_.loops[sink.loop].packs, code_.of(sink.column), sink.target,
            sink.pitch);
      });
    }
  }

  /// Loads, then values and stores, then the reductions that the next stage waits for.
  void print_stage(int stage) {
    std::vector<std::string> reductions;
    std::vector<int> values, rows;
    const std::vector<int> loads = loads_at(stage);
    for (const int load : loads) rows.push_back(body_.loads[load].row);
    for (const Sink& sink : body_.sinks) {
      if (sink.stage != stage) continue;
      values.push_back(sink.value);
      if (sink.kind == Sink::Kind::store) values.push_back(sink.target);
    }
    code_.line("");
    code_.declare(rows, true);
    if (stage == 0 && sums()) code_.declare(lone_reads(), true);
    if (sums() && prefetches_first() && stage == 0) print_prefetches();
    if (!tiling_.is_streamed) print_loads(loads);
    if (sums() && !prefetches_first() && stage == last_) print_prefetches();
    if (stage == 0) code_.declare(lone_reads(), true);
    if (stage == 0 && tiling_.cluster > 1 && !sums()) code_.line("open_mailboxes<Spec>();");
    if (body_.reductions.empty() && !sums()) code_.line("release_next_kernel();");
    code_.declare(values, true);
    for (std::size_t i = 0; i < body_.reductions.size(); ++i) {
      if (body_.reductions[i].stage != stage) continue;
      code_.line("{} {};", body_.reductions[i].accumulator,
                 reductions.emplace_back(formatted("r{}", i)));
    }
    if (tiling_.is_streamed) {
      const auto packs = std::ranges::max(body_.loops, {}, &Body::Loop::packs).packs;
      code_.line("#pragma unroll 1");
      code_.block(formatted("for (int first = lane; first < {}; first += {})", packs,
                            tiling_.team() * tiling_.steps),
                  [&] { print_loads(loads), print_loops(stage); });
    } else {
      print_loops(stage);
    }
    if (reductions.empty()) return;
    code_.line("reduce_row<Spec, {}>({}, {});", stage, turn_, join(reductions, ", "));
    if (stage + 1 == last_ && !sums()) code_.line("release_next_kernel();");
    if (!carries_into(stage + 1)) keep_packed();
  }

  /// After two reductions, a backward pass has fewer registers in its latest values than in the
  /// loads that made them. So its last stage lets the compiler keep those.
  bool carries_into(int stage) const { return sums() && stage == last_ && last_ > 1; }

  /// Otherwise the compiler keeps the floats that it has made of the loads.
  void keep_packed() {
    if (tiling_.is_streamed || (!sums() && tiling_.steps * pack(0) <= 16)) return;
    for (const int load : held_) code_.line("keep_packed(x{});", load);
  }

  std::vector<int> loads_at(int stage) {
    std::vector<int> loads;
    auto used = body_.loads_for([&](const Sink& it) { return it.stage == stage; });
    if (carries_into(stage)) {
      for (const int id : body_.loads_for([&](const Sink& it) { return it.stage == stage - 1; }))
        std::erase(used, id);
    }
    for (int id = 0; id < std::ssize(body_.loads); ++id) {
      const Body::Load& load = body_.loads[id];
      const bool is_held = std::ranges::binary_search(to_hold_, id);
      if (is_held ? body_.terms[load.row].stage == stage : std::ranges::binary_search(used, id)) {
        loads.push_back(id);
        if (is_held) held_.insert(id);
      }
    }
    return loads;
  }

  void print_loads(const std::vector<int>& loads) {
    for (const int id : loads) {
      const Body::Load& load = body_.loads[id];
      if (declared_.insert(id).second || tiling_.is_streamed) {
        code_.line("Packed<{}, {}> x{}[{}];", device_type(load.dtype), load.count, id,
                   steps(load.loop));
      }
    }
    for (int loop = 0; loop < std::ssize(body_.loops); ++loop) {
      std::vector<int> own, columns;
      std::ranges::copy_if(loads, std::back_inserter(own),
                           [&](int id) { return body_.loads[id].loop == loop; });
      for (const int id : own) columns.push_back(body_.loads[id].column);
      if (own.empty()) continue;
      each_pack(loop, [&] {
        code_.declare(columns, false);
        for (const int id : own) {
          const Body::Load& load = body_.loads[id];
          code_.line("load<Spec>(x{}[s], {}, {});", id, code_.of(load.row), code_.of(load.column));
        }
      });
    }
  }

  /// Of one value for the whole row. They start with the loads, whichever stage needs them.
  std::vector<int> lone_reads() const {
    std::vector<int> reads;
    for (int id = 0; id < std::ssize(body_.terms); ++id) {
      const Term& its = body_.terms[id];
      if (its.code.starts_with("read") && its.loop < 0 && its.stage == 0) reads.push_back(id);
    }
    return reads;
  }

  /// That delays the row in hand. It pays only with little else in flight: in a lone block, and
  /// with narrow loads that no barrier follows.
  bool prefetches_first() const {
    return tiling_.resident_blocks == 1 || (last_ == 0 && pack(0) < 4);
  }

  /// A block that sums takes one row after another, and would otherwise wait for memory at each.
  void print_prefetches() {
    code_.block("if (walk.has_next_row())", [&] { print_prefetches(loads_at(0)); });
  }

  void print_prefetches(const std::vector<int>& loads) {
    for (int tensor = 0; tensor < std::ssize(body_.tensors); ++tensor) {
      const auto is_known = [&](int row, int column) {
        return body_.terms[row].code == formatted("row{}", tensor) &&
               !body_.terms[column].uses_data;
      };
      const auto prefetch = [&](int column) {
        code_.line("prefetch<Spec>(next_row(row{0}, arguments.tensors[{0}]), {1});", tensor,
                   code_.of(column));
      };
      for (const int id : lone_reads()) {
        if (const auto& its = body_.terms[id].operands; is_known(its[0], its[1])) prefetch(its[1]);
      }
      for (const int id : loads) {
        const Body::Load& load = body_.loads[id];
        if (!is_known(load.row, load.column)) continue;
        each_pack(load.loop, [&] {
          if (load.is_broadcast) code_.line("if (arguments.tensors[{}].step == 0) break;", tensor);
          prefetch(load.column);
        });
      }
    }
  }

  void print_loops(int stage) {
    const auto chosen = [&](int loop, auto is_wanted) {
      std::vector<const Sink*> sinks;
      for (const Sink& it : body_.sinks) {
        if (it.stage == stage && it.loop == loop && is_wanted(it)) sinks.push_back(&it);
      }
      return sinks;
    };
    // A sum of exponentials first finds the maximum of what the thread has.
    const auto is_exponential = [&](const Sink& it) {
      return it.kind == Sink::Kind::reduce &&
             body_.reductions[it.target].accumulator.starts_with("SumExp");
    };
    std::set<int> exponentials;
    for (int loop = 0; loop < std::ssize(body_.loops); ++loop) {
      print_loop(loop, chosen(loop, is_exponential), true);
      for (const Sink* sink : chosen(loop, is_exponential)) exponentials.insert(sink->target);
    }
    for (const int each : exponentials) code_.line("r{}.rescale();", each);
    if (!exponentials.empty()) keep_packed();
    for (int loop = 0; loop < std::ssize(body_.loops); ++loop)
      print_loop(loop, chosen(loop, [](const Sink&) { return true; }), false);
  }

  void print_loop(int loop, const std::vector<const Sink*>& sinks, bool previews) {
    if (sinks.empty()) return;
    std::vector<int> values;
    for (const Sink* sink : sinks) {
      const std::vector<int> its =
          is_dot(*sink) ? body_.terms[sink->value].operands : std::vector{sink->value};
      values.insert(values.end(), its.begin(), its.end());
      if (its.size() == 1 && is_dot(*sink)) values.push_back(its[0]);
    }
    const auto is_reduction = [](const Sink* it) { return it->kind == Sink::Kind::reduce; };
    each_pack(loop, [&] {
      if (sums() && tiling_.block_rows > 1 && last_ > 0 &&
          !std::ranges::all_of(sinks, is_reduction))
        code_.line("if (!walk.has_row()) continue;");
      for (const Sink* sink : sinks) {
        if (sink->kind == Sink::Kind::store)
          code_.line("{} {}[{}];", body_.terms[sink->value].type, name_of(*sink), pack(loop));
      }
      code_.line("#pragma unroll");
      code_.block(formatted("for (int i = 0; i < {}; ++i)", pack(loop)), [&] {
        code_.declare(values, false);
        for (const Sink* sink : sinks) print_sink(*sink, previews);
      });
      for (const Sink* sink : sinks) {
        if (sink->kind == Sink::Kind::store)
          code_.line("store<Spec>({}, {}, {});", name_of(*sink), code_.of(sink->target),
                     code_.of(sink->column));
      }
    });
  }

  void print_sink(const Sink& sink, bool previews) {
    const std::string name = name_of(sink);
    if (sink.kind == Sink::Kind::store)
      return code_.line("{}[i] = {};", name, code_.of(sink.value));
    const std::string total = sink.kind == Sink::Kind::reduce ? name + ".value" : name + "[s][i]";
    if (const auto& factors = body_.terms[sink.value].operands; is_dot(sink)) {
      code_.line("{0} = fmaf({1}, {2}, {0});", total, code_.of(factors.front()),
                 code_.of(factors.back()));
    } else if (sink.kind == Sink::Kind::reduce) {
      code_.line("{}.{}({});", name, previews ? "preview" : "add", code_.of(sink.value));
    } else {
      code_.line("{} += {};", total, code_.of(sink.value));
    }
  }

  /// Whether it adds up products of floats.
  bool is_dot(const Sink& sink) const {
    const Term& term = body_.terms[sink.value];
    const bool adds = sink.kind == Sink::Kind::reduce
                          ? body_.reductions[sink.target].accumulator == "Sum<float>"
                          : sink.kind == Sink::Kind::sum_over_rows;
    return adds && term.loop >= 0 && (term.code == "{0} * {1}" || term.code == "{0} * {0}");
  }

  std::string name_of(const Sink& sink) const {
    if (sink.kind == Sink::Kind::reduce) return formatted("r{}", sink.target);
    return formatted("{}{}", sink.kind == Sink::Kind::store ? "y" : "sums",
                     &sink - body_.sinks.data());
  }

  template <class Inside>
  void each_pack(int loop, Inside inside) {
    const std::int64_t packs = body_.loops[loop].packs, span = tiling_.team() * steps(loop);
    const bool is_full = tiling_.is_streamed
                             ? packs == longest() && packs % span == 0
                             : packs == tiling_.team() * tiling_.steps * tiling_.tiles;
    each_step(loop, [&] {
      if (!is_full) code_.line("if (t >= {}) continue;", packs);
      inside();
    });
  }

  template <class Inside>
  void each_step(int loop, Inside inside) {
    code_.line("#pragma unroll");
    code_.block(formatted("for (int s = 0, t = {}; s < {}; ++s, t += {})",
                          tiling_.is_streamed ? "first" : "lane", steps(loop), tiling_.team()),
                [&] {
                  if (tiling_.can_split() && steps(loop) > 1)
                    code_.line("if (!walk.has_step(s)) continue;");
                  inside();
                });
  }

  std::int64_t longest() const {
    return std::ranges::max(body_.loops, {}, &Body::Loop::packs).packs;
  }
  int pack(int loop) const { return body_.loops[loop].pack; }
  std::int64_t steps(int loop) const {
    return std::min<std::int64_t>((body_.loops[loop].packs - 1) / tiling_.team() + 1,
                                  tiling_.steps);
  }

  const Body& body_;
  const Tiling& tiling_;
  Code& code_;
  int last_;
  std::string_view turn_ = sums() ? "walk.turn" : "0";
  std::vector<int> to_hold_;
  std::set<int> declared_, held_;  ///< Loads.
};

}  // namespace

void print_rows(Code& code, const Body& body, std::string_view row) {
  std::vector<std::string> names;
  for (const Body::Tensor& each : body.tensors) {
    names.push_back(formatted("row{}", names.size()));
    code.line("auto {} = first_row<{}{}>(arguments.tensors[{}]);", names.back(),
              each.is_written ? "" : "const ", device_type(each.dtype), names.size() - 1);
  }
  code.line("find_rows(arguments.map, {}, {});", row, join(names, ", "));
}

void print_prologue(Code& code, const TiledBody& prologue) {
  Printer(prologue, code).print_prologue();
}

std::string source_of(const TiledBody& kernel, std::string_view name, std::size_t numbers) {
  const std::size_t tensors = kernel.body.tensors.size();
  const std::string parameter =
      kernel.has_products() ? formatted("ProductArguments<{}, {}, {}> all", tensors, numbers,
                                        kernel.prologue ? kernel.prologue->body.tensors.size() : 0)
                            : formatted("FusedArguments<{}, {}> arguments", tensors, numbers);
  Code code(kernel.body.terms);
  code.line("#include \"templates/{}.cuh\"\n\nnamespace fusejit {{\n", template_of(kernel));
  code.line("template <class Spec>\n__global__ void __launch_bounds__({}, Spec::resident_blocks)",
            kernel.tiling.block_threads());
  code.block(formatted("    {}(const __grid_constant__ {})", name, parameter), [&] {
    kernel.has_products() ? print_products(code, kernel) : Printer(kernel, code).print();
  });
  code.line("\n}}  // namespace fusejit");
  return code.text();
}

}  // namespace fusejit::fusion
