// The order in which every row of a batch of a meets all of that batch's weights.
#pragma once

namespace nvfp4 {

struct Dense {
  template <class Base>
  using Problem = Base;
};

}  // namespace nvfp4
