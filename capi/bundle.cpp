// Bundles. Reading one's manifest adds its fused functions to the registry.
#include <algorithm>

#include "capi/handles.hpp"
#include "deploy/manifest_item.hpp"
#include "fusejit/deploy.hpp"
#include "runtime/engine_state.hpp"
#include "support/log.hpp"

using namespace fusejit;
using namespace fusejit::capi;

struct fusejit_bundle {
  Bundle bundle;
};

namespace {

BundleSet& bundles_of(const fusejit_engine* engine) {
  return state_of(required(engine, "engine").engine).fetcher.stores().bundles();
}

/// Reads no more manifests than it must. A damaged one hides no other bundle's functions.
const Op& find_in(const BundleSet& bundles, std::string_view name) {
  for (const Bundle& bundle : bundles.all()) {
    if (has_op(name)) break;
    try {
      manifest_of(bundle);
    } catch (const Error& error) {
      log::warn("ignoring a bundle's fused functions: {}", error.what());
    }
  }
  return find_op(name);
}

}  // namespace

fusejit_status fusejit_bundle_open(const char* path, fusejit_bundle** bundle) {
  return create(bundle, [&] { return Bundle(fs::path(text_of(path, "path"))); });
}

fusejit_status fusejit_bundle_from_memory(const void* bytes, size_t size, fusejit_bundle** bundle) {
  return create(bundle, [&] {
    return Bundle({text_of(static_cast<const char*>(bytes), "bytes"), size},
                  "the bundle in memory");
  });
}

void fusejit_bundle_destroy(fusejit_bundle* bundle) { delete bundle; }

fusejit_status fusejit_bundle_list_ops(const fusejit_bundle* bundle, const fusejit_op** ops,
                                       size_t capacity, size_t* count) {
  return guarded([&] {
    const Manifest manifest = manifest_of(required(bundle, "bundle").bundle);
    std::vector<const Op*> found;
    for (const auto& [identity, item] : ManifestAccess::items(manifest)) {
      if (item->op != nullptr && std::ranges::count(found, item->op) == 0)
        found.push_back(item->op);
    }
    list(std::move(found), ops, capacity, count);
  });
}

fusejit_status fusejit_engine_add_bundle(fusejit_engine* engine, const fusejit_bundle* bundle) {
  return guarded([&] { bundles_of(engine).add(required(bundle, "bundle").bundle); });
}

fusejit_status fusejit_engine_preload(const fusejit_engine* engine, int32_t device) {
  return guarded([&] {
    Manifest all;
    for (const Bundle& bundle : bundles_of(engine).all()) all.add(manifest_of(bundle));
    preload(engine->engine, all, device);
  });
}

fusejit_status fusejit_op_find(const fusejit_engine* engine, const char* name,
                               const fusejit_op** op) {
  return guarded([&] {
    const Op& found = find_in(bundles_of(engine), text_of(name, "name"));
    required(op, "op") = &fusejit_op::of(found);
  });
}
