/// Attention while decoding. The rules of ops.hpp hold here too.
#pragma once

#include "fusejit/ops.hpp"

namespace fusejit {

/// What decode_attention reads. All but the mask have one type. Strides of 0 broadcast the mask or
/// the bias.
struct DecodeAttentionInputs {
  ConstTensor q;                         ///< [batch, heads, queries, head_size].
  ConstTensor k, v;                      ///< [batch, key_heads, length, head_size].
  std::optional<ConstTensor> mask = {};  ///< [batch, heads, queries, length]. True where seen.
  std::optional<ConstTensor> bias = {};  ///< Likewise. It is added to the scores.
};

/// out = softmax(scale q k^T + bias) v. Each head of keys serves a run of heads of queries. A query
/// that sees no key gives 0. It is for a few queries: every four read the keys again.
FUSEJIT_API void decode_attention(const Engine& engine, Stream stream, const Tensor& out,
                                  const DecodeAttentionInputs& inputs, float scale,
                                  Workspace workspace = {});

/// The bytes of workspace, on any GPU. It reads q's type, and the shapes of q and k.
FUSEJIT_API std::size_t decode_attention_workspace(const DecodeAttentionInputs& inputs);

}  // namespace fusejit
