// Reading a mapped file past its end, after something truncated it, raises SIGBUS.
#pragma once

namespace fpq {

// From now on a page that cannot be read holds zeros, and is counted. For the whole process.
void survive_lost_pages();
int lost_pages();

}  // namespace fpq
