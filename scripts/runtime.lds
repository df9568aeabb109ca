/* SPDX-License-Identifier: GPL-2.0 */
/* For Makefile.runtime: joins the sections that are left of the kernel's crates. */

SECTIONS {
	.text 0 : { *(.text .text.*) }
	.rodata 0 : { *(.rodata .rodata.*) }
	.data 0 : { *(.data .data.*) }
	.bss 0 : { *(.bss .bss.*) }
}
