// Moving tiles between shared memory and tensors of any layout.
#pragma once

#include "templates/core/async_copy.cuh"
#include "templates/scan/float_tile.cuh"

namespace fusejit {

// Where a tile's elements lie in its shared memory.
struct Place {
  FUSEJIT_DEVICE int of(int row, int step) const {
    return shift + row * row_pitch + step * step_pitch;
  }

  // Unpacking shorts costs the scan up to a tenth of its time, but on sm_100 ints would spill.
#if __CUDA_ARCH__ / 100 == 10
  alignas(8) unsigned short shift;
  unsigned short row_pitch, step_pitch, has_aligned_quads;
#else
  int shift, row_pitch, step_pitch, has_aligned_quads;
#endif
};

// A window on a tensor, which it holds as it lies in global memory: in lines along whichever axis
// is contiguous, and with each element at the same place within its 16 bytes. So lines of any
// alignment are copied 16 bytes at a time, in the background. With no contiguous axis, elements are
// copied one by one.
//
// The window's place is in shared memory too. So it takes no registers, and each warp can copy a
// different tile with the same code. It moves by whole tiles.
template <class T, int rows, int steps, int threads>
class Tile {
 public:
  using Type = T;
  using Values = Share<rows, steps, threads>;

  // One thread calls this, and then the block synchronises. With a null origin nothing is copied.
  // `whole` is all that the window will ever cover.
  FUSEJIT_DEVICE void aim(T* origin, int64 row_stride, int64 step_stride, Extent whole) {
    const T* last = origin + max((whole.real_rows - 1) * row_stride, 0LL) +
                    max((whole.real_steps - 1) * step_stride, 0LL);
    const bool by_row = step_stride == 1 || row_stride != 1;
    const int shift = reinterpret_cast<unsigned long long>(origin) / sizeof(T) % piece;
    const int skew = (by_row ? row_stride : step_stride) & (piece - 1);
    // An odd number of pieces spreads the lines over the banks.
    const int pitch = (by_row ? steps : rows) + piece + skew;
    place_.shift = shift;
    place_.row_pitch = by_row ? pitch : 1;
    place_.step_pitch = by_row ? 1 : pitch;
    place_.has_aligned_quads = by_row && (shift | skew) % 4 == 0;
    source_ = {origin,
               row_stride,
               step_stride,
               step_stride == 1 || row_stride == 1,
               (shift | skew) != 0,
               piece_of(last)};
  }

  // One warp calls each of the next four.
  FUSEJIT_DEVICE void fetch(Extent extent) {
    const Window window(*this, extent);
    if (window.global == nullptr) return;
    // With few rows, the choice would cost more than it saves.
    if (rows >= 128 && window.is_whole && window.is_skewed && window.by_row &&
        extent.steps_left >= steps + piece) {
      window.fetch_spanned_pieces();
    } else if (window.is_whole) {
      window.for_whole_pieces(
          [](T* shared, T* global) { copy_to_shared(shared, global, max_access_bytes); });
      if (!window.is_skewed) return;
      window.for_lines([&](T* shared, T* global) {
        if (const int skew = skew_of(global); skew > 0)
          window.fetch_start(shared + window.length - skew, global + window.length - skew, skew);
      });
    } else if (window.has_lines) {
      window.for_pieces([&](T* shared, T* global, int /*begin*/, int end) {
        window.fetch_start(shared, global, min(end, piece));
      });
    } else {
      window.for_elements([](T* shared, T* global) { *shared = *global; });
    }
  }

  // Brings the lines into the L2.
  FUSEJIT_DEVICE void prefetch(Extent extent) {
    const Window window(*this, extent);
    if (window.global == nullptr || !window.has_lines) return;
    window.for_lines(
        [](T* /*shared*/, T* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); });
  }

  FUSEJIT_DEVICE void store(Extent extent) { store(Window(*this, extent), false, false); }

  // For a window that moves forward a tile at a time. The end of a row that shares a piece with the
  // next tile is kept for then, since a partial piece takes many instructions to store.
  FUSEJIT_DEVICE void store_in_order(Extent extent, bool is_last) {
    const Window window(*this, extent);
    const bool keeps = window.is_skewed && window.by_row && window.has_lines;
    store(window, keeps && extent.first_step > 0, keeps && !is_last);
    if (!keeps) return;
    __syncwarp();
    window.keep_ends();
  }

  // A thread's share, still on its way from shared memory. Loads queue behind other warps'
  // exponentials, so a thread does well to start those of all its tiles before it uses any.
  struct Loaded {
    // Whatever lies beyond the tensor's end is in them too.
    FUSEJIT_DEVICE Values values() const {
      if (!is_packed) return Values::from([&](int q, int i) { return T::unpack(word[q][i], 0); });
      return Values::from(
          [&](int q, int i) { return T::unpack(word[q][i / per_word], i % per_word); });
    }

    alignas(16) unsigned word[Values::count][4];
    bool is_packed;
  };

  FUSEJIT_DEVICE Place place() const { return place_; }

  FUSEJIT_DEVICE Loaded load(Place place) const {
    struct alignas(4 * sizeof(T)) Words {
      unsigned word[4 / per_word];
    };
    Loaded loaded;
    loaded.is_packed = place.has_aligned_quads;
    if (place.has_aligned_quads) {
      Values::for_each([&](int q, int row, int step) {
        const T* quad = data_ + place.shift + row * place.row_pitch + step;
        *reinterpret_cast<Words*>(loaded.word[q]) = *reinterpret_cast<const Words*>(quad);
      });
    } else {
      Values::for_each([&](int q, int row, int step) {
        const T* quad = data_ + place.of(row, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) loaded.word[q][i] = quad[i * place.step_pitch].bits;
      });
    }
    return loaded;
  }

  FUSEJIT_DEVICE Values read() const { return load(place_).values(); }

  FUSEJIT_DEVICE void write(const Values& values) { write(values, place_); }

  FUSEJIT_DEVICE void write(const Values& values, Place place) {
    const auto rounded = [&](int q) {
      return Pack<T, 4>::from([&](int i) { return values[q][i]; });
    };
    if (place.has_aligned_quads) {
      Values::for_each([&](int q, int row, int step) {
        rounded(q).store(data_ + place.shift + row * place.row_pitch + step);
      });
    } else {
      Values::for_each([&](int q, int row, int step) {
        rounded(q).store(data_ + place.of(row, step), place.step_pitch);
      });
    }
  }

 private:
  FUSEJIT_CONSTANT int piece = max_access_bytes / sizeof(T);
  FUSEJIT_CONSTANT int per_word = 4 / sizeof(T);
  FUSEJIT_CONSTANT int longest = rows > steps ? rows : steps;

  struct alignas(16) Source {
    T* origin;
    int64 row_stride, step_stride;
    bool has_lines;
    bool is_skewed;  // Some lines start within a piece, and so end in one more.
    unsigned last_piece;
  };

  // The low bits of the number of an address's piece.
  static FUSEJIT_DEVICE unsigned piece_of(const T* global) {
    return reinterpret_cast<unsigned long long>(global) / max_access_bytes;
  }

  // The elements of its piece that lie before an address.
  static FUSEJIT_DEVICE int skew_of(const T* global) {
    return unsigned(reinterpret_cast<unsigned long long>(global)) / sizeof(T) % piece;
  }

  static FUSEJIT_DEVICE void move_piece(T* target, const T* source) {
    Pack<T, piece> pack;
    pack.load(source);
    pack.store(target);
  }

  // The lines of an extent, as one warp goes over them. Visits get a place in either memory.
  struct Window {
    FUSEJIT_DEVICE Window(Tile& tile, Extent extent) {
      const Source source = tile.source_;
      const Place place = tile.place_;
      by_row = place.step_pitch == 1;
      has_lines = source.has_lines;
      is_skewed = source.is_skewed;
      last_piece = source.last_piece;
      is_whole = has_lines && extent.real_rows == rows && extent.real_steps == steps &&
                 longest <= warp_size * piece;
      shared = tile.data_ + place.shift;
      global = source.origin + extent.first_row * source.row_stride +
               extent.first_step * source.step_stride;
      lines = by_row ? extent.real_rows : extent.real_steps;
      length = by_row ? extent.real_steps : extent.real_rows;
      pitch = by_row ? place.row_pitch : place.step_pitch;
      stride = by_row ? source.row_stride : source.step_stride;
      step_stride = source.step_stride;
    }

    template <class Visit>
    FUSEJIT_DEVICE void for_lines(Visit visit) const {
#pragma unroll 1
      for (int line = lane(); line < lines; line += warp_size)
        visit(shared + line * pitch, global + line * stride);
    }

    // Moves each line's last piece to its start. A load waits long behind the exponentials, so
    // several are under way at once.
    FUSEJIT_DEVICE void keep_ends() const {
      constexpr int at_once = rows > 4 * warp_size ? 4 : (rows + warp_size - 1) / warp_size;
#pragma unroll 1
      for (int first = lane(); first < lines; first += at_once * warp_size) {
        Pack<T, piece> ends[at_once];
        T* starts[at_once];
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
          const int line = first + k * warp_size;
          starts[k] = shared + line * pitch - skew_of(global + line * stride);
          if (line < lines) ends[k].load(starts[k] + steps);
        }
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
          if (first + k * warp_size < lines) ends[k].store(starts[k]);
        }
      }
    }

    // Of a whole tile. They begin before a line that is skewed, and stop short of its end.
    template <class Visit>
    FUSEJIT_DEVICE void for_whole_pieces(Visit visit) const {
      constexpr int total = rows * steps / piece;
      const int line = line_of(lane(), 0), offset = (lane() - line * pieces()) * piece;
      const int next = line_of(warp_size, 0);
      unsigned near = __cvta_generic_to_shared(shared + line * pitch + offset);
      auto far = reinterpret_cast<unsigned long long>(global + line * stride + offset);
#pragma unroll 4
      for (int first = 0; first < total; first += warp_size) {
        if (total >= warp_size || lane() < total) {
          visit(
              static_cast<T*>(__cvta_shared_to_generic(near / max_access_bytes * max_access_bytes)),
              reinterpret_cast<T*>(far / max_access_bytes * max_access_bytes));
        }
        near += next * pitch * sizeof(T);
        far += next * stride * sizeof(T);
      }
    }

    // Of a whole tile whose rows go on for another piece. Shared memory takes a cycle for each
    // sector that a copy reads, so all of a line's pieces go in one instruction.
    FUSEJIT_DEVICE void fetch_spanned_pieces() const {
      constexpr int spanned = steps / piece + 1, at_once = warp_size / spanned;
      const int first = lane() / spanned, offset = lane() % spanned * piece;
      if (first >= at_once) return;
      unsigned near = __cvta_generic_to_shared(shared + first * pitch + offset);
      auto far = reinterpret_cast<unsigned long long>(global + first * stride + offset);
#pragma unroll 4
      for (int line = first; line < rows; line += at_once) {
        copy_to_shared(__cvta_shared_to_generic(near / max_access_bytes * max_access_bytes),
                       reinterpret_cast<T*>(far / max_access_bytes * max_access_bytes),
                       max_access_bytes);
        near += at_once * pitch * sizeof(T);
        far += at_once * stride * sizeof(T);
      }
    }

    // Each piece that holds some of a line, with the [begin, end) of it that the line covers.
    template <class Visit>
    FUSEJIT_DEVICE void for_pieces(Visit visit) const {
#pragma unroll 1
      for (unsigned index = lane(); index < lines * (pieces() + 1); index += warp_size) {
        const int line = line_of(index, 1);
        T* const start = global + line * stride;
        const int offset = (index - line * (pieces() + 1)) * piece - skew_of(start);
        if (offset < length)
          visit(shared + line * pitch + offset, start + offset, -offset, length - offset);
      }
    }

    template <class Visit>
    FUSEJIT_DEVICE void for_elements(Visit visit) const {
#pragma unroll 1
      for (unsigned index = lane(); index < lines * steps; index += warp_size) {
        const int row = index / steps, step = index % steps;
        if (step < length)
          visit(shared + row * pitch + step, global + row * stride + step * step_stride);
      }
    }

    // The first `count` elements of a piece. The tensor's memory may end within its last piece, and
    // compute-sanitizer counts a background copy as a read of all 16 bytes.
    FUSEJIT_DEVICE void fetch_start(T* shared, const T* global, int count) const {
      if (count < piece && piece_of(global) == last_piece) {
        Pack<T, piece> pack;
        pack.load(global, 1, 0, count);
        pack.store(shared);
      } else {
        copy_to_shared(shared, global, count * sizeof(T));
      }
    }

    static FUSEJIT_DEVICE unsigned lane() { return threadIdx.x % warp_size; }
    FUSEJIT_DEVICE int pieces() const { return by_row ? steps / piece : rows / piece; }
    FUSEJIT_DEVICE int line_of(unsigned index, unsigned spare) const {
      return by_row ? index / (steps / piece + spare) : index / (rows / piece + spare);
    }

    T *shared, *global;
    int lines, length, pitch;
    unsigned last_piece;
    int64 stride, step_stride;
    bool by_row, has_lines, is_skewed, is_whole;
  };

  static FUSEJIT_DEVICE void store(const Window& window, bool has_kept, bool will_keep) {
    if (window.global == nullptr) return;
    if (window.is_whole && (!window.is_skewed || (has_kept && will_keep))) {
      window.for_whole_pieces([](T* shared, T* global) { move_piece(global, shared); });
    } else if (window.has_lines) {
      window.for_pieces([&](T* shared, T* global, int begin, int end) {
        Pack<T, piece> pack;
        pack.load(shared);
        if ((begin <= 0 || has_kept) && end >= piece) {
          pack.store(global);
        } else {
          pack.store(global, 1, has_kept ? 0 : begin, end);
        }
      });
    } else {
      window.for_elements([](T* shared, T* global) { *global = *shared; });
    }
  }

  alignas(16) T data_[rows * steps + 2 * piece * longest];
  Source source_;
  alignas(16) Place place_;
};

// The block's first `warps` warps take turns at calling visit(tile, index). `turn` spreads several
// arrays of tiles over different warps.
template <unsigned warps, class Tile, int count, class Visit>
FUSEJIT_DEVICE void by_warps(Tile (&tiles)[count], int turn, Visit visit) {
#pragma unroll 1
  for (int i = (threadIdx.x / warp_size + warps - turn % warps) % warps; i < count; i += warps)
    visit(tiles[i], i);
}

template <unsigned warps, class Tile, int count>
FUSEJIT_DEVICE void fetch_all(Tile (&tiles)[count], Extent extent, int turn = 0) {
  by_warps<warps>(tiles, turn, [&](Tile& tile, int /*index*/) { tile.fetch(extent); });
}

template <unsigned warps, class Tile, int count>
FUSEJIT_DEVICE void store_all(Tile (&tiles)[count], Extent extent, int turn = 0) {
  by_warps<warps>(tiles, turn, [&](Tile& tile, int /*index*/) { tile.store(extent); });
}

}  // namespace fusejit
