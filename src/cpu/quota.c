#include "cpu/quota.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_BYTES = 4096 };

/* The file's first number, or its second. 0 if there is none, as in "max". */
static double number_in(const char *folder, const char *name, int second) {
    char path[2 * LINE_BYTES + 64], text[64] = "", *rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    const double first = strtod(fgets(text, sizeof text, file) ? text : "", &rest);
    fclose(file);
    return second ? strtod(rest, NULL) : first;
}

/* The tightest limit of a group and its ancestors. In a container the mount may be the group itself. */
static double limit_of(const char *root, char *group, int is_v1) {
    double limit = INT_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        char folder[2 * LINE_BYTES];
        *end = 0;
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, is_v1 ? "/cpu" : "", group);
        const double quota = number_in(folder, is_v1 ? "cpu.cfs_quota_us" : "cpu.max", 0);
        const double period = number_in(folder, is_v1 ? "cpu.cfs_period_us" : "cpu.max", !is_v1);
        if (quota > 0 && period > 0)
            limit = fmin(limit, ceil(quota / period));
    }
    return limit;
}

int rapt_cpu_quota(const char *root) {
    char line[LINE_BYTES];
    double limit = INT_MAX;
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (!groups)
        return INT_MAX;
    /* A line is "id:controllers:path", with no controllers in version 2. */
    while (fgets(line, sizeof line, groups)) {
        const int is_v1 = strstr(line, ":cpu,") || strstr(line, ",cpu:") || strstr(line, ":cpu:");
        char *path = strchr(line, '/');
        if (path && (is_v1 || strncmp(line, "0::", 3) == 0))
            limit = fmin(limit, limit_of(root, path, is_v1));
    }
    fclose(groups);
    return (int)limit;
}
