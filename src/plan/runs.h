/* How the decode kernel shares out a batch.
 *
 * A unit is one tile of rows of one KV head, where row r is query r / group. It takes its sequence's visible
 * keys in tiles. Blocks work in teams, each member on its own share of the KV heads. The units of the batch, in
 * the order sequence, head, row tile, lie on a line: each takes `unit_cost` places, and then one for each key
 * tile. The line is cut into equal runs, one for each team, and a piece is what a team does of a unit in one
 * go.
 *
 * For batch invariance a unit's pieces are fixed segments, and a run has those that start in it. */
#ifndef RAPT_PLAN_RUNS_H
#define RAPT_PLAN_RUNS_H

#include "plan/mask.h"

enum { RAPT_DECODE_ROWS = 16, RAPT_MAX_SEGMENTS = 32 };
enum { RAPT_TEAM_AREA_ROWS = 2 * RAPT_DECODE_ROWS }; /* all that a run needs, without segments */

typedef struct rapt_dealing {
    int32_t short_len; /* sequences with more queries are left out */
    int32_t team_heads, unit_cost;
    int32_t least_run;
    int32_t segment_step; /* a segment is a multiple of this many tiles; 0: there are no segments */
    int32_t area_rows;    /* of partial results, that a block has room for */
} rapt_dealing;

typedef struct rapt_decode_work {
    rapt_sequence s;
    rapt_range keys;
    int32_t row_tiles;
    int32_t units;          /* 0 for a sequence that is left out, or has no keys */
    int32_t tiles, segment; /* of each unit */
} rapt_decode_work;

RAPT_SHARED int rapt_most_rows(const rapt_attention *p, const rapt_sequence *s) {
    return rapt_min(s->q_len * p->group, RAPT_DECODE_ROWS);
}

RAPT_SHARED rapt_decode_work rapt_decode_work_of(const rapt_attention *p, const rapt_dealing *d, int tile_keys,
                                                 int b) {
    rapt_decode_work w;
    rapt_fault unused;
    rapt_resolve(p, b, &w.s, &unused);
    w.keys = rapt_visible(p, &w.s, 0, w.s.q_len - 1);
    w.row_tiles = rapt_ceil_div(w.s.q_len * p->group, RAPT_DECODE_ROWS);
    w.units = w.s.k_len && w.s.q_len <= d->short_len ? w.row_tiles * d->team_heads : 0;
    w.tiles = rapt_ceil_div(w.keys.end - w.keys.begin, tile_keys);
    w.segment = 0;
    if (d->segment_step && w.units) {
        const int most = rapt_min(d->area_rows / rapt_most_rows(p, &w.s), RAPT_MAX_SEGMENTS);
        w.segment = rapt_round_up(rapt_ceil_div(w.tiles, most), d->segment_step);
    }
    return w;
}

/* A kernel that knows the dealing to have no segments can leave out their code. */
RAPT_SHARED int rapt_segment_of(const rapt_dealing *d, const rapt_decode_work *w) {
    return d->segment_step ? w->segment : 0;
}

RAPT_SHARED int64_t rapt_places_of(const rapt_dealing *d, const rapt_decode_work *w) {
    return (int64_t)w->units * (w->tiles + d->unit_cost);
}

typedef struct rapt_run {
    int64_t length; /* of every run but the last */
    int64_t begin, end;
} rapt_run;

RAPT_SHARED rapt_run rapt_run_of(const rapt_dealing *d, int64_t places, int teams, int team) {
    rapt_run run;
    run.length = (places + teams - 1) / teams;
    run.length = run.length < d->least_run ? d->least_run : run.length;
    run.begin = run.length * team;
    run.end = run.begin + run.length < places ? run.begin + run.length : places;
    return run;
}

typedef struct rapt_piece {
    int64_t origin; /* the place of its unit's first tile */
    int32_t work;   /* an index into the works at hand */
    int32_t unit;
    int32_t begin, end; /* tiles */
} rapt_piece;

/* What comes before a run's first piece. The run begins in the work whose places start at `first_place`. */
RAPT_SHARED rapt_piece rapt_enter_run(const rapt_dealing *d, const rapt_decode_work *w, int work,
                                      int64_t first_place, const rapt_run *run) {
    rapt_piece piece;
    piece.work = work;
    piece.unit = (int32_t)((run->begin - first_place) / (w->tiles + d->unit_cost));
    piece.origin = first_place + (int64_t)piece.unit * (w->tiles + d->unit_cost) + d->unit_cost;
    const int tile = rapt_max((int)(run->begin - piece.origin), 0);
    const int segment = rapt_segment_of(d, w);
    piece.begin = piece.end = segment ? rapt_min(rapt_round_up(tile, segment), w->tiles) : tile;
    return piece;
}

/* False at the end of the run, or of the `count` works. In the second case it goes on from work 0 of the next.
 */
RAPT_SHARED bool rapt_next_piece(const rapt_dealing *d, const rapt_decode_work *works, int count,
                                 const rapt_run *run, rapt_piece *piece) {
    for (piece->begin = piece->end; piece->work < count && piece->origin + piece->begin < run->end;) {
        const rapt_decode_work *w = &works[piece->work];
        if (w->units && piece->begin < w->tiles) {
            const int64_t end = rapt_segment_of(d, w) ? piece->begin + w->segment : run->end - piece->origin;
            piece->end = (int32_t)(end < w->tiles ? end : w->tiles);
            return true;
        }
        piece->origin += w->units ? w->tiles + d->unit_cost : 0;
        piece->begin = piece->end = 0;
        if (++piece->unit >= w->units) {
            piece->unit = 0;
            piece->work++;
        }
    }
    return false;
}

/* The tile at which a unit's last piece begins, at the latest. */
RAPT_SHARED int rapt_last_start(const rapt_dealing *d, const rapt_decode_work *w) {
    return rapt_segment_of(d, w) ? (w->tiles - 1) / w->segment * w->segment : w->tiles - 1;
}

/* Whether other teams have pieces of this unit. A run shares at most two: its first and its last. */
RAPT_SHARED bool rapt_is_shared(const rapt_dealing *d, const rapt_decode_work *w, const rapt_run *run,
                                const rapt_piece *piece) {
    return piece->origin < run->begin || piece->origin + rapt_last_start(d, w) >= run->end;
}

typedef struct rapt_sharing {
    int32_t first_team; /* which owns the unit's counter */
    int32_t pieces, index;
} rapt_sharing;

RAPT_SHARED rapt_sharing rapt_sharing_of(const rapt_dealing *d, const rapt_decode_work *w, const rapt_run *run,
                                         int team, const rapt_piece *piece) {
    rapt_sharing sharing;
    sharing.first_team = (int32_t)(piece->origin / run->length);
    sharing.pieces = rapt_segment_of(d, w)
                         ? rapt_ceil_div(w->tiles, w->segment)
                         : (int32_t)((piece->origin + w->tiles - 1) / run->length) - sharing.first_team + 1;
    sharing.index = rapt_segment_of(d, w) ? piece->begin / w->segment : team - sharing.first_team;
    return sharing;
}

/* Where piece `index` of a shared unit leaves its partial result: from a row of a team's area. */
typedef struct rapt_partial_place {
    int32_t team, row;
} rapt_partial_place;

RAPT_SHARED rapt_partial_place rapt_partial_place_of(const rapt_dealing *d, int first_team, int index,
                                                     int rows) {
    rapt_partial_place place;
    place.team = first_team + (d->segment_step ? 0 : index);
    place.row = d->segment_step ? index * rows : index ? 0 : RAPT_DECODE_ROWS;
    return place;
}

#endif
