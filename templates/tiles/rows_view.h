// A tensor as tile.cuh copies it.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

// [batch, length, heads, width].
struct RowsView : View {
  bool is_aligned;  // Its rows are runs of whole, aligned packets of 16 bytes.
};

}  // namespace fusejit
