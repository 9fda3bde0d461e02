#include "runtime/capture.hpp"

#include <tuple>

namespace fusejit {
namespace {

/// CUDA 12's and 13's headers give this version different names.
using GetCaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                const CUgraphNode**, const void**, std::size_t*);

struct GraphApi {
  static const GraphApi& of(const Driver& driver) {
    static const GraphApi api{driver.library};
    return api;
  }

  const SharedLibrary& library;
  FUSEJIT_IMPORT_AS(GetCaptureInfo, capture_info, cuStreamGetCaptureInfo_v3);
  FUSEJIT_IMPORT(create_object, cuUserObjectCreate);
  FUSEJIT_IMPORT(give_object, cuGraphRetainUserObject);
};

}  // namespace

CUgraph capturing_graph(const DeviceScope& scope, Stream stream) {
  const Driver& driver = scope.driver();
  const GraphApi& api = GraphApi::of(driver);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  driver.check(api.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr),
               "query the stream");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr;
}

void tie_to_graph(const DeviceScope& scope, CUgraph graph, std::shared_ptr<void> share) {
  using Share = std::shared_ptr<void>;
  const Driver& driver = scope.driver();
  const GraphApi& api = GraphApi::of(driver);
  constexpr const char* action = "tie memory to the graph";
  auto lent = std::make_unique<Share>(std::move(share));
  const auto give_back = [](void* held) { delete static_cast<Share*>(held); };
  CUuserObject object = nullptr;
  driver.check(
      api.create_object(&object, lent.get(), give_back, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
      action);
  std::ignore = lent.release();
  driver.check(api.give_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE), action);
}

}  // namespace fusejit
