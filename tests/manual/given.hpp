// What the manual's C++ snippets take from the reader's program.
#include <fusejit/fusejit.hpp>

using fusejit::DType;

extern fusejit::Engine engine;
extern fusejit::Stream stream;
extern fusejit::Workspace workspace;
extern void *pointer, *qkv, *scratch, *out_ptr, *x_ptr;
extern int rows, batch, length, tokens, rank, size;
extern float scale;

extern fusejit::Tensor x, a, b, u, q, k, v, g, z, A, B, C, D, beta, delta, dt, gate, mask, weight,
    bias, delta_bias, dt_bias, cosines, sines, residual, residual_out, out, first, last, state,
    conv_state, initial_state, last_state, cu_seqlens, state_indices;
extern fusejit::Tensor dx, dy, da, db, du, dq, dk, dv, dg, dz, dA, dB, dC, dD, dbeta, ddelta, ddt,
    dweight, dbias, ddt_bias, dresidual, dresidual_out, dinitial_state, dinitial_states,
    dfinal_states, dlast_state;

std::vector<std::string> gather_over_mpi(const std::string& bytes);
