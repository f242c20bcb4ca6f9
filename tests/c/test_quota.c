/* The CPU quota, read from made-up control groups. */
#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for mkdtemp() */
#include "check.h"
#include "cpu/quota.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>

static char root[] = "quota-XXXXXX";

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    CHECK(file != NULL);
    fputs(text, file);
    fclose(file);
}

int main(void) {
    CHECK(mkdtemp(root) != NULL);
    CHECK(rapt_cpu_quota(root) == INT_MAX);

    put("proc/self/cgroup", "0::/pod/box\n");
    put("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
    CHECK(rapt_cpu_quota(root) == INT_MAX);
    put("sys/fs/cgroup/pod/box/cpu.max", "850000 100000\n");
    CHECK(rapt_cpu_quota(root) == 9);
    put("sys/fs/cgroup/pod/cpu.max", "200000 50000\n");
    CHECK(rapt_cpu_quota(root) == 4);

    put("proc/self/cgroup", "0::/\n");
    put("sys/fs/cgroup/cpu.max", "1000 100000\n");
    CHECK(rapt_cpu_quota(root) == 1);

    /* Version 1, where a container sees the host's path and has its own group mounted. */
    put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
    put("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
    put("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CHECK(rapt_cpu_quota(root) == INT_MAX);
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
    CHECK(rapt_cpu_quota(root) == 3);
    return 0;
}
