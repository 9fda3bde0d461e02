// Cuts sequences into pieces of a given span, from each one's own start, and numbers the pieces.
//
// The host sizes grids and workspaces without reading the offsets. So a sequence's first piece has
// the slot `begin / span + position`, which leaves room for the pieces before it and a few slots
// unused. Offsets are clamped to the row, so bad ones name no step and no slot out of range.
#pragma once

#include "templates/chunks/sequences.h"
#include "templates/core/view.cuh"

namespace fusejit {

class Sequence {
 public:
  FUSEJIT_DEVICE Sequence(const Sequences& all, int position)
      : all_(all),
        position_(position),
        row(is_packed() ? 0 : position),
        begin(is_packed() ? offset(all, position) : 0),
        end(is_packed() ? max(offset(all, position + 1), begin) : all.length) {}

  static FUSEJIT_DEVICE Sequence with_slot(const Sequences& all, int slot, int span) {
    if (all.offsets.data == nullptr) return {all, slot / pieces_of(all.length, span)};
    int low = 0, high = all.count - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (offset(all, middle) / span + middle <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return {all, low};
  }

  // Padding is read as zeros, and has no state.
  FUSEJIT_DEVICE bool is_padding() const {
    return is_packed() && (position_ == 0 || position_ == all_.count - 1);
  }
  FUSEJIT_DEVICE int state() const { return is_packed() ? position_ - 1 : position_; }

  // An empty sequence has one piece, which hands its state on.
  FUSEJIT_DEVICE int pieces(int span) const { return pieces_of(end - begin, span); }
  FUSEJIT_DEVICE int first_slot(int span) const {
    return is_packed() ? begin / span + position_ : position_ * pieces(span);
  }

  // The places where two pieces meet have numbers too, of which a row has `length / span`.
  FUSEJIT_DEVICE int first_cut(int span) const { return row * (all_.length / span) + begin / span; }

 private:
  static FUSEJIT_DEVICE int pieces_of(int steps, int span) { return max(steps - 1, 0) / span + 1; }

  static FUSEJIT_DEVICE int offset(const Sequences& all, int position) {
    if (position == 0 || position == all.count) return position == 0 ? 0 : all.length;
    return min(max(*address<int>(all.offsets, position - 1), 0), all.length);
  }

  FUSEJIT_DEVICE bool is_packed() const { return all_.offsets.data != nullptr; }

  const Sequences& all_;
  int position_;

 public:
  int row, begin, end;
};

// The piece in a slot.
struct Piece {
  FUSEJIT_DEVICE Piece(const Sequences& all, int slot, int span)
      : sequence(Sequence::with_slot(all, slot, span)),
        index(slot - sequence.first_slot(span)),
        count(sequence.pieces(span)),
        begin(exists() ? sequence.begin + index * span : 0),
        steps(exists() ? min(span, sequence.end - begin) : 0) {}

  FUSEJIT_DEVICE bool exists() const { return index >= 0 && index < count; }
  FUSEJIT_DEVICE int steps_to_read() const { return sequence.is_padding() ? 0 : steps; }

  Sequence sequence;
  int index, count;  // Among its sequence's.
  int begin, steps;
};

}  // namespace fusejit
