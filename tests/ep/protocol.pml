/* The flags and buffer reuse of src/ep/control.h and rounds.c, for ranks that map each other.
 *
 * Every rank makes CALLS calls, with no barrier between them. Their kinds are any, and any call may
 * be abandoned after the headers. Each buffer holds the number of the call that last wrote it; a
 * reader must find its own call's, which fails if it comes too early or the next writer too soon.
 * With -DLEAVES=1, rank 0 may leave the group in any wait, and no other rank may wait for ever.
 * -DBUG=n leaves out one wait (1 to 5), the mark of a rank that leaves (6) or the skipping of an
 * abandoned call's later rounds (7), to show that each is needed and that the model can tell. */
#define OPENED 0
#define WEIGHTS_SENT 1
#define SUMS_READY 2
#define DONE 3
#define AT(owner, writer) ((owner) * RANKS + (writer))

mtype = { dispatch, borrow, combine, summed, abandon };
mtype kinds[CALLS + 1];

byte flags[RANKS * RANKS], headers[RANKS * RANKS], tags[RANKS * RANKS], inbox[RANKS * RANKS];
byte rows[RANKS * RANKS], output[RANKS];
bool left[RANKS];

inline signal(phase) {
    for (peer : 0 .. RANKS - 1) { flags[AT(peer, me)] = 4 * round + phase }
}

inline await(value, number) {
    for (peer : 0 .. RANKS - 1) {
        if
        :: BUG == number || flags[AT(me, peer)] >= value
        :: flags[AT(me, peer)] < value && (left[peer] || (LEAVES && me == 0)) -> goto leave
        fi
    }
}

#define write_to_all(buffer) for (peer : 0 .. RANKS - 1) { buffer[AT(peer, me)] = call }
#define read_from_all(buffer) for (peer : 0 .. RANKS - 1) { assert(buffer[AT(me, peer)] == call) }

proctype rank(byte me) {
    byte call, round, peer;
    for (call : 1 .. CALLS) {
        await((round > 0 -> 4 * round + DONE : 0), 1);
        round++;
        /* A combine packs its rows, unless the experts have written them in place. */
        if
        :: kinds[call] == combine && kinds[call - 1] != borrow -> output[me] = call
        :: else
        fi;
        write_to_all(headers);
        signal(OPENED);
        await(4 * round + OPENED, 2);
        read_from_all(headers);
        if
        :: kinds[call] == abandon ->
            signal(DONE);
            /* Rank 0 has refused. The others may have the call's second round queued. */
            if
            :: BUG == 7 && me > 0 ->
                await(4 * round + DONE, 1);
                round++;
                write_to_all(headers);
                signal(OPENED);
                await(4 * round + OPENED, 2);
                signal(DONE)
            :: else
            fi
        :: kinds[call] == dispatch ->
            write_to_all(tags);
            write_to_all(inbox);
            signal(DONE);
            await(4 * round + DONE, 3);
            read_from_all(tags);
            read_from_all(inbox)
        :: kinds[call] == borrow ->
            write_to_all(tags);
            write_to_all(rows);
            signal(DONE);
            await(4 * round + DONE, 3);
            read_from_all(tags);
            /* The experts, outside any call. */
            read_from_all(rows);
            output[me] = call + 1
        :: kinds[call] == combine ->
            for (peer : 0 .. RANKS - 1) { assert(output[peer] == call) };
            signal(DONE)
        :: kinds[call] == summed ->
            write_to_all(tags);
            signal(WEIGHTS_SENT);
            await(4 * round + WEIGHTS_SENT, 4);
            read_from_all(tags);
            /* The sums go to whichever buffer the experts' results are not in. */
            if
            :: kinds[call - 1] == borrow -> for (peer : 0 .. RANKS - 1) { rows[AT(me, peer)] = call }
            :: else -> output[me] = call
            fi;
            signal(SUMS_READY);
            await(4 * round + SUMS_READY, 5);
            for (peer : 0 .. RANKS - 1) {
                assert((kinds[call - 1] == borrow -> rows[AT(peer, me)] : output[peer]) == call)
            };
            signal(DONE)
        fi
    };
    goto finished;
leave:
    left[me] = BUG != 6;
finished:
    skip
}

init {
    byte i;
    atomic {
        for (i : 1 .. CALLS) {
            if
            :: kinds[i] = combine
            :: kinds[i] = summed
            :: kinds[i - 1] != borrow -> kinds[i] = dispatch
            :: kinds[i - 1] != borrow -> kinds[i] = borrow
            :: kinds[i - 1] != borrow -> kinds[i] = abandon
            fi
        };
        for (i : 0 .. RANKS - 1) { run rank(i) }
    }
}
