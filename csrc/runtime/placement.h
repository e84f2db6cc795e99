// Which node memory lies on. A page goes to the node of the thread that touches it first, which needs no call that a
// container may refuse and gives way to a policy that the user has set.
#pragma once

#include "runtime/team.h"

namespace engine {

// Lays weights end to end, so that small ones share huge pages. A region is freed with the last weight in it.
class Arena {
public:
    // On several nodes, each thread's share of the bytes lies on that thread's node.
    Memory take(Team& team, Index bytes);

private:
    Memory cut(Index bytes, bool huge);

    Memory region_;
    Index size_ = 0, used_ = 0;
};

// Makes some huge pages of an allocation resident, on each node in turn, and changes nothing in them.
void interleave(Team& team, byte* memory, Index first_page, Index pages);

}  // namespace engine
