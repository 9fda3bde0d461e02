// Graphs, their text, and how they are cut into kernels.
#include "fusion/schedule.hpp"
#include "tests/helpers.hpp"

namespace fusejit::test::graphs {
namespace {

using fusion::Graph;
using fusion::Schedule;

Expr row(int place, std::int64_t width, DType dtype = DType::bf16) {
  return fusion::input({place, dtype, width});
}
Graph graph_of(const Expr& value) { return Graph::traced({{value.node(), value.dtype()}}); }

}  // namespace

TEST_CASE("a graph does not depend on how its function is spelled") {
  const Expr x = row(0, 64), w = row(1, 64), other_x = row(3, 64), other_w = row(7, 64);
  CHECK_EQ(graph_of(x * x * w + 2 * (x * 1)).text(),
           graph_of((other_x + 0) * (Expr(1.5f) + 0.5f) + other_w * pow(other_x, 2)).text());
  CHECK_NE(graph_of(x - w).text(), graph_of(w - x).text());
}

TEST_CASE("the gradient of a softmax reads its statistics and reduces once") {
  const Graph forward = graph_of(softmax(row(0, 4096)));
  const Schedule schedule(*gradient(forward, {true}, {true}, true).graph, true);
  REQUIRE_EQ(schedule.kernels.size(), 1);
  CHECK_EQ(schedule.kernels[0].body.reductions.size(), 1);
  // Its maximum and its sum are one pass.
  CHECK_EQ(Schedule(forward, true).kernels.at(0).body.reductions.size(), 1);
}

TEST_CASE("a wide row takes a cluster where there are any, and is otherwise read again") {
  const Graph graph = graph_of(softmax(row(0, 131072)));
  const fusion::Tiling with = Schedule(graph, true).kernels.at(0).tiling;
  const fusion::Tiling without = Schedule(graph, false).kernels.at(0).tiling;
  CHECK((with.cluster > 1 && !with.is_streamed));
  CHECK((without.cluster == 1 && without.is_streamed));
}

TEST_CASE("reductions over groups of two sizes take two kernels") {
  const Expr groups = reshape(rms_norm(row(0, 1024), 1e-6f), {8, 128});
  CHECK_EQ(Schedule(graph_of(groups / amax(groups)), true).kernels.size(), 2);
}

TEST_CASE("a graph's text is checked") {
  const std::string start = "v0 = input dtype=bf16 width=8 place=0\n";
  for (const auto& [rest, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "needs an output"},
           {"v1 = exp v1", "line 2: v1 is no earlier value"},
           {"v1 = system v0", "unknown primitive"},
           {"v1 = slice v0 groups=1 begin=4 count=5", "columns within its operand"},
           {"v1 = constant dtype=fp32 value=1);exit(", "value cannot be"},
           {"v1 = activate v0 activation=none::x", "a known activation"},
           {"v1 = sum v0 groups=3", "groups that divide"},
           {"v1 = exp v0\nv2 = product v0 v1", "a weight that is an argument"},
           {"v1 = input dtype=bf16 width=12 place=1\nv2 = product v0 v1", "rows are as wide as x"},
           {"v1 = exp v0 name=x", "name does not belong here"},
           {"row v0 dtype=int32", "cannot be int32"},
           {std::string(2 << 20, ' '), "at most 1.0 MiB"}}) {
    const std::string text = start + rest;
    CHECK_ERROR(Graph::parse(text), invalid_argument, message);
  }
  CHECK_EQ(Graph::parse("\r\n v0 =  input\tdtype=bfloat16 width=8\r\nrow v0 dtype=bf16").text(),
           start + "row v0 dtype=bf16\n");
}

}  // namespace fusejit::test::graphs
