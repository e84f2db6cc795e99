// Operations that treat each token alone. Indices are checked when they are read, since a replay finds new ones.
#pragma once

#include "ops/operation.h"

namespace engine {

Operation embed(std::shared_ptr<const Matrix> table, std::span<const int32_t> token_ids, Rows out);
Operation rms_norm(const Isa& isa, Rows x, std::optional<Rows> residual, std::span<const float> weight, float eps,
                   Rows out);
Operation layer_norm(const Isa& isa, Rows x, std::optional<Rows> addend, std::span<const float> weight,
                     std::span<const float> bias, float eps, Rows out);
Operation rotary(const Isa& isa, Rows query, Rows key, std::span<const int32_t> positions, Rows cos_sin);
Operation gated_activation(const Isa& isa, Rows gate, Rows up, Activation activation, Rows out);
Operation scale_add(const Isa& isa, Rows x, float factor, std::optional<Rows> addend, Rows out);
Operation soft_cap(const Isa& isa, Rows x, float cap);

}  // namespace engine
