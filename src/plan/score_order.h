/* The scores of rapt_select_keys as unsigned integers in the same order, with NaN the lowest. */
#ifndef RAPT_PLAN_SCORE_ORDER_H
#define RAPT_PLAN_SCORE_ORDER_H

#include "plan/element.h"

#define RAPT_SCORE_NONE 0u           /* where there is no key */
#define RAPT_SCORE_FAULT 0xffffffffu /* of a key in a bad page */

RAPT_SHARED uint32_t rapt_ordered_score(float score) {
    const uint32_t bits = rapt_to_bits(score + 0.0f); /* which is never -0 */
    return isnan(score) ? RAPT_SCORE_NONE + 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

#endif
