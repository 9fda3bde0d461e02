#include "runtime/stream_order.hpp"

namespace fusejit {
namespace {

/// Few programs need these, so Driver does not look them up.
struct StreamApi {
  static const StreamApi& of(const Driver& driver) {
    static const StreamApi api{driver.library};
    return api;
  }

  const SharedLibrary& library;
  FUSEJIT_IMPORT(create_event, cuEventCreate);
  FUSEJIT_IMPORT(record_event, cuEventRecord);
  FUSEJIT_IMPORT(destroy_event, cuEventDestroy_v2);
  FUSEJIT_IMPORT(wait_for_event, cuStreamWaitEvent);
  FUSEJIT_IMPORT(is_capturing, cuStreamIsCapturing);
  FUSEJIT_IMPORT(synchronize, cuStreamSynchronize);
};

bool is_captured(const Driver& driver, Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.check(StreamApi::of(driver).is_capturing(stream, &status), "query the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace

void order_streams(const DeviceScope& scope, Stream earlier, Stream later) {
  const Driver& driver = scope.driver();
  if (is_captured(driver, earlier)) return;
  const StreamApi& api = StreamApi::of(driver);
  CUevent event = nullptr;
  driver.check(api.create_event(&event, CU_EVENT_DISABLE_TIMING), "order two streams");
  CUresult result = api.record_event(event, earlier);
  if (result == CUDA_SUCCESS) result = api.wait_for_event(later, event, 0);
  api.destroy_event(event);
  driver.check(result, "order two streams");
}

void wait_for_stream(const DeviceScope& scope, Stream stream) {
  const Driver& driver = scope.driver();
  if (!is_captured(driver, stream))
    driver.check(StreamApi::of(driver).synchronize(stream), "wait for the kernel");
}

}  // namespace fusejit
