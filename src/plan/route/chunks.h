/* Which chunked kernel takes the long requests of a recurrent operator. */
#ifndef RAPT_PLAN_ROUTE_CHUNKS_H
#define RAPT_PLAN_ROUTE_CHUNKS_H

#include "plan/route/kernels.h"

/* Gives the route a `prefill` for the requests past `short_len` tokens, if a kernel has its features. */
void rapt_route_chunks(rapt_route *r, const rapt_recurrent *p, int short_len, const rapt_gpu *gpu);

#endif
