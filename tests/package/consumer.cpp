#include <fusejit/fusejit.hpp>

#include "packed.hpp"

int main() {
  const fusejit::Engine compiling;
  try {
    compiling.kernel("not C++", "k").compile("sm_90");
    return 1;
  } catch (const fusejit::Error& error) {
    if (error.kind() != fusejit::ErrorKind::compile) return 2;
  }

  // Without a disk cache, warming succeeds only for what the embedded bundle holds.
  fusejit::Engine engine({.cache_size = 0});
  engine.add_bundle(packed());
  auto manifest = fusejit::Manifest::from_file(MANIFEST);
  manifest.add_op("rms_norm hidden=64 dtype=fp16");
  return warm(engine, manifest, {.archs = {"sm_80", "sm_90"}}).cached == 6 ? 0 : 3;
}
