from libc.stdint cimport int64_t


cdef struct Counter:
    int64_t value
    char padding[120]  # keeps counters out of each other's cache lines, which are fetched in pairs


cdef struct Worker:
    int index
    int team_size
    Counter *finished  # tasks done, over all stages
    Counter *cursors  # (team_size,): the next ticket in each thread's share
    int64_t first_ticket  # of the current stage
    int64_t expected  # `finished` once the current stage is done


ctypedef void (*Program)(void *context, Worker *worker) noexcept nogil
ctypedef void (*Task)(void *context, int task, int thread) noexcept nogil

cdef int run_team(int threads, Program program, void *context) except -1 nogil
cdef void share(Worker *worker, int count, Task task, void *context) noexcept nogil
