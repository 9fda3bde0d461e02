// Prints a kernel with products, as calls of templates/fused/products.cuh.
#include "fusion/code.hpp"

namespace fusejit::fusion {
namespace {

void print_prologue_loop(Code& outer, const TiledBody& prologue) {
  Code code(prologue.body.terms, 1);
  code.block("for (int row = products.first_row(); row < products.end_row(); ++row)", [&] {
    code.line("const auto& arguments = all.prologue;");
    code.line("const int g = 0, lane = threadIdx.x;");
    print_rows(code, prologue.body, "row");
    code.line("products.hold(row0, row);");
    print_prologue(code, prologue);
  });
  code.line("if (products.is_only_prologue()) return;\n");
  outer.append(code.text());
}

/// What an epilogue reads is on its way while the sums are made.
void print_reads(Code& code, const Body& body) {
  for (int id = 0; id < std::ssize(body.terms); ++id) {
    const Term& its = body.terms[id];
    if (!its.code.starts_with("read") || !body.terms[its.operands[0]].operands.empty() ||
        body.terms[its.operands[1]].uses_data)
      continue;
    const bool is_for_one = its.loop >= 0 && body.loops.size() > 1;
    code.name(id, is_for_one ? formatted("tile.segment == {} ? {} : 0", its.loop, code.of(id))
                             : code.of(id));
  }
}

void print_stores(Code& code, const Body& body, int segment) {
  std::vector<Body::Sink> sinks = body.sinks;
  std::erase_if(sinks, [&](const Body::Sink& it) { return it.loop != segment; });
  std::vector<int> values;
  for (const Body::Sink& sink : sinks) values.push_back(sink.value);
  code.declare(values, false);
  for (int i = 0; const Body::Sink& sink : sinks) {
    code.line("const {} y{}[] = {{{}}};", body.terms[sink.value].type, i, code.of(sink.value));
    code.line("store<Spec>(y{}, {}, t);", i++, code.of(sink.target));
  }
}

}  // namespace

void print_products(Code& code, const TiledBody& kernel) {
  const Body& body = kernel.body;
  code.line("const Products<Spec> products(all.products);");
  code.line("wait_for_previous_kernel();");
  code.line("release_next_kernel();\n");
  if (kernel.prologue) print_prologue_loop(code, *kernel.prologue);
  code.line("const auto& arguments = all.epilogue;");
  print_rows(code, body, "products.own_row()");
  code.line("products.find_factor(row{});", body.factor);
  code.block("for (auto tile = products.first(); tile.exists; tile = products.after(tile))", [&] {
    code.line("const int t = tile.own_column();");
    print_reads(code, body);
    code.line("float sums[2];");
    code.line("if (!products.multiply(tile, sums)) continue;");
    for (int segment = 0; segment < std::ssize(body.loops); ++segment) {
      code.block(formatted("if (tile.segment == {})", segment),
                 [&] { print_stores(code, body, segment); });
    }
  });
}

}  // namespace fusejit::fusion
