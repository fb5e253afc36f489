"""One parallel region, in which every thread walks the same stages and takes what tasks it can.

A stage ends when its tasks are done, not when every thread has arrived. So a thread that lost its core
between tasks holds no one up, and later passes through the stages that it missed. For that to work, the
stages and their task counts must not depend on anything that the tasks write.
"""

from cython.parallel cimport parallel, threadid
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from cism_core.native.arena cimport Arena


cdef extern from "cpu.h" nogil:
    const uint64_t CISM_IEEE_MODE
    int64_t cism_read(const int64_t *at)
    void cism_add(int64_t *at, int64_t amount)
    bint cism_advance(int64_t *at, int64_t seen)
    void cism_pause()
    void cism_prefetch(const void *address)
    uint64_t cism_swap_float_mode(uint64_t mode)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<omp.h>" nogil:
    const int omp_pause_soft
    int omp_pause_resource_all(int kind)
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int *ids)

cdef enum:
    SPINS = 500  # some 20 microseconds: longer than a decode task, so a longer wait means a lost core


def release_threads():
    with nogil:
        omp_pause_resource_all(omp_pause_soft)


def bound_cpus():
    cdef int place, count
    cdef int *ids
    cdef Arena arena = Arena()
    cpus = set()
    for place in range(omp_get_num_places()):
        count = omp_get_place_num_procs(place)
        ids = <int *>arena.zeros(count, sizeof(int))
        omp_get_place_proc_ids(place, ids)
        cpus.update([ids[i] for i in range(count)])
    return cpus


cdef int run_team(int threads, Program program, void *context) except -1 nogil:
    cdef Counter *counters = <Counter *>calloc(1 + threads, sizeof(Counter))
    if counters == NULL:
        raise MemoryError
    with parallel(num_threads=threads):
        run_worker(threadid(), threads, counters, program, context)
    free(counters)
    return 0


cdef void run_worker(int index, int threads, Counter *counters, Program program,
                     void *context) noexcept nogil:
    cdef Worker worker = Worker(index, threads, counters, counters + 1, 0, 0, Streams(NULL, 0, 0, 0))
    cdef uint64_t mode = cism_swap_float_mode(CISM_IEEE_MODE)
    program(context, &worker)
    cism_swap_float_mode(mode)


cdef inline void fetch_line(Streams *streams) noexcept nogil:
    cdef int i
    for i in range(streams.count):
        cism_prefetch(streams.start + i * streams.stride)
    streams.start += 64
    streams.lines -= 1


cdef void parallel_for(Worker *worker, int count, LoopBody body, void *context) noexcept nogil:
    """Runs one stage of `count` tasks, and returns when all are done.

    Each thread starts on a run of neighbouring tasks, which keeps its memory reads in sequence, and then
    helps with the others' runs. Tickets only ever rise, so a late thread cannot claim a past task.
    """
    cdef int length = run_length(worker, count)
    cdef int64_t ticket, end = worker.first_ticket + length
    cdef int turn, owner, number, done = 0, spins = 0
    for turn in range(worker.team_size):
        owner = (worker.index + turn) % worker.team_size
        while True:
            ticket = cism_read(&worker.cursors[owner].value)
            if ticket >= end:
                break
            if cism_advance(&worker.cursors[owner].value, ticket):
                number = owner * length + <int>(ticket - worker.first_ticket)
                if number < count:
                    body(context, number, worker.index)
                    done += 1
    if done:
        cism_add(&worker.finished.value, done)
    worker.first_ticket = end
    worker.expected += count
    while cism_read(&worker.finished.value) < worker.expected:
        if worker.upcoming.lines:
            fetch_line(&worker.upcoming)
        elif spins < SPINS:
            spins += 1
            cism_pause()
        else:
            sched_yield()
