#include <fusejit/fusejit.hpp>

int main() {
  const fusejit::Engine engine;
  try {
    engine.kernel("not C++", "k").compile("sm_90");
    return 1;
  } catch (const fusejit::Error& error) {
    if (error.kind() != fusejit::ErrorKind::compile) return 2;
  }
  fusejit::Manifest manifest;
  manifest.add_op("rms_norm hidden=64 dtype=fp16");
  return warm(engine, manifest, {.archs = {"sm_90"}}).compiled == 2 ? 0 : 3;
}
