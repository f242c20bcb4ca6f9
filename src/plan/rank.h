/* The scores of rapt_select_keys as unsigned integers in the same order, with NaN the lowest. */
#ifndef RAPT_PLAN_RANK_H
#define RAPT_PLAN_RANK_H

#include "plan/element.h"

#define RAPT_RANK_NONE 0u           /* of a place without a key */
#define RAPT_RANK_FAULT 0xffffffffu /* of a key in a bad page */

RAPT_SHARED uint32_t rapt_rank_of(float score) {
    const uint32_t bits = rapt_to_bits(score + 0.0f); /* which is never -0 */
    return isnan(score) ? RAPT_RANK_NONE + 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

#endif
