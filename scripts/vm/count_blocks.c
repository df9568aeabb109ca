// SPDX-License-Identifier: GPL-2.0
/*
 * A QEMU plugin that counts how often each block of the guest's kernel runs.
 *
 * Its one argument, table=PATH, names the table. That is a shared mapping, so another program can
 * read it at any time without disturbing the guest.
 */

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Debian ships no header for plugins. */
int qemu_plugin_version = 4;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*callback)(unsigned int, void *),
					  int flags, void *data);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);

#define SLOTS (1 << 19)

static struct block {
	uint64_t address, instructions, runs;
} *blocks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void on_run(unsigned int cpu, void *data)
{
	__atomic_fetch_add(&((struct block *)data)->runs, 1, __ATOMIC_RELAXED);
}

static struct block *find(uint64_t address, uint64_t instructions)
{
	uint64_t start = address * 0x9e3779b97f4a7c15 >> 32;

	for (uint64_t step = 0; step < SLOTS; step++) {
		struct block *block = &blocks[(start + step) % SLOTS];

		if (!block->address)
			*block = (struct block){ address, instructions, 0 };
		if (block->address == address && block->instructions == instructions)
			return block;
	}
	fputs("count_blocks: the table is full\n", stderr);
	abort();
}

static void on_translation(uint64_t id, void *tb)
{
	uint64_t address = qemu_plugin_tb_vaddr(tb);
	struct block *block;

	/* User space has the lower half. */
	if ((int64_t)address >= 0)
		return;
	pthread_mutex_lock(&lock);
	block = find(address, qemu_plugin_tb_n_insns(tb));
	pthread_mutex_unlock(&lock);
	qemu_plugin_register_vcpu_tb_exec_cb(tb, on_run, 0, block);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	const size_t size = SLOTS * sizeof(*blocks);
	int file;

	if (argc != 1 || strncmp(argv[0], "table=", 6)) {
		fputs("count_blocks: the one argument is table=PATH\n", stderr);
		return -1;
	}
	file = open(argv[0] + 6, O_RDWR | O_CREAT | O_TRUNC, 0644);
	if (file < 0 || ftruncate(file, size) ||
	    (blocks = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED) {
		perror(argv[0]);
		return -1;
	}
	close(file);
	qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
	return 0;
}
