// What a compiled kernel and the stand-in's scheduler know of each other. Both sides include this.
#pragma once

/// What the attributes of a kernel's parameters stand for.
struct StandInThread {
  unsigned long buffer;
  unsigned long shared;
  unsigned position[3];
  unsigned count[3];
  unsigned simdgroup;
  unsigned lane;
};

#pragma GCC visibility push(default)
extern "C" {
// The first three wait until all the lanes, or for a barrier all the threads, have come to the same line.
/// Returns each lane's value.
const unsigned* stand_in_exchange(int line, unsigned value);
void stand_in_multiply(int line, float* d, const float* a, const float* b, const float* c);
void stand_in_barrier(int line);
unsigned stand_in_lane();
/// The first of the two elements of a matrix that this lane holds, counted along the rows.
unsigned stand_in_element();
void stand_in_require(bool holds, int line, const char* what);
}
#pragma GCC visibility pop
