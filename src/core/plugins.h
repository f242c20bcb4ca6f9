#ifndef RAPT_CORE_PLUGINS_H
#define RAPT_CORE_PLUGINS_H

/* Loads the installed plug-ins, once. They may bring in torch, so calls on the CPU do without. */
void rapt_load_installed(void);

#endif
