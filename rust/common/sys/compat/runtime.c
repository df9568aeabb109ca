// SPDX-License-Identifier: GPL-2.0
/* What the `kernel` crate expects of a kernel with Rust, for a module that brings the crate along. */

#include <linux/printk.h>
#include <linux/slab.h>
#include <linux/stdarg.h>
#include <linux/string.h>
#include <linux/vmalloc.h>

/* As long as a record of the log can be. */
#define LINE_SIZE 1024

/* The crate's own. Returns where the text would end if all of it fitted. */
char *rust_fmt_argument(char *start, char *end, const void *arguments);

/*
 * Takes the place of _printk() in the crate, since this kernel cannot print %pA. The format is a
 * level, and then either "%s: %pA" or, to continue a line, "%pA".
 */
int rgni_runtime_printk(const char *format, ...)
{
	const char *module = NULL;
	char line[LINE_SIZE], *last = line + sizeof(line) - 1, *end;
	int level = printk_get_level(format);
	va_list list;

	va_start(list, format);
	if (strstr(format, "%s"))
		module = va_arg(list, const char *);
	end = rust_fmt_argument(line, last, va_arg(list, const void *));
	va_end(list);
	*min(end, last) = '\0';

	if (!module)
		return _printk(KERN_CONT "%s", line);
	return _printk(KERN_SOH "%c%s: %s", level, module, line);
}

/* The kernel does not export it, but kvrealloc() hands it all that was mapped by vmalloc(). */
void *vrealloc_noprof(const void *old, size_t size, gfp_t flags)
{
	if (old)
		return kvrealloc_noprof(old, size, flags);
	return size ? __vmalloc_noprof(size, flags) : NULL;
}
