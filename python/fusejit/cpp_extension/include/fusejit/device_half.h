/// What the device half of a split source starts with.
#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <fusejit/aten/accessor.h>
#include <fusejit/aten/narrow.h>

using ulong = unsigned long;

using fusejit_uint64_t = unsigned long;
using fusejit_intptr_t = long;
using fusejit_uintptr_t = unsigned long;
namespace std {
using ::fusejit_int64_t, ::fusejit_intptr_t, ::fusejit_uint64_t, ::fusejit_uintptr_t;
}
