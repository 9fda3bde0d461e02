/// Lets the host's compiler read CUB, for its sizes and its launches. CUB's device code is all in
/// templates that a host half never instantiates, so the intrinsics need only be declared.
#include <fusejit/as_nvcc.h>
// These need the macros that the builder writes there.
#include <device_launch_parameters.h>
// And this needs threadIdx.
#include <crt/device_functions.h>
