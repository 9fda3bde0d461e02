/// Ordering a launch with the work of other streams. Nothing waits for a stream that is being
/// captured, since nothing runs there.
#pragma once

#include "runtime/device_scope.hpp"

namespace fusejit {

/// Makes what `later` is given from now on wait for what `earlier` has been given so far.
void order_streams(const DeviceScope& scope, Stream earlier, Stream later);

/// Makes this thread wait for the stream.
void wait_for_stream(const DeviceScope& scope, Stream stream);

}  // namespace fusejit
