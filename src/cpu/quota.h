#ifndef RAPT_CPU_QUOTA_H
#define RAPT_CPU_QUOTA_H

/* The CPUs' worth of time that the process's control groups allow, rounded up; INT_MAX without a limit.
 * `root` comes before /proc and /sys. */
int rapt_cpu_quota(const char *root);

#endif
