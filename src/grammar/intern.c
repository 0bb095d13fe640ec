#include "grammar/intern.h"

#include <stdlib.h>
#include <string.h>

static uint32_t hash_of(const char *key, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, key + at, sizeof word);
        hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
    }
    return (uint32_t)(hash >> 32);
}

static void double_slots(hx_heap *h, hx_interner *t) {
    const int64_t count = hx_max(2 * t->slot_count, 16);
    int32_t *slots = hx_take(h, count, sizeof *slots);
    memset(slots, -1, (size_t)count * sizeof *slots);
    for (int32_t i = 0; i < t->count; i++) {
        int64_t slot = t->entries[i].hash & (count - 1);
        while (slots[slot] >= 0) {
            slot = (slot + 1) & (count - 1);
        }
        slots[slot] = i;
    }
    t->slots = slots;
    t->slot_count = count;
}

int32_t hx_intern(hx_heap *h, hx_interner *t, const void *key, size_t size) {
    if (2 * t->count >= t->slot_count) {
        double_slots(h, t);
    }
    key = size > 0 ? key : "";
    const uint32_t hash = hash_of(key, size);
    int64_t slot = hash & (t->slot_count - 1);
    hx_spend(h, 1 + (int64_t)size / 32);
    for (; t->slots[slot] >= 0; slot = (slot + 1) & (t->slot_count - 1)) {
        const hx_entry *entry = &t->entries[t->slots[slot]];
        if (entry->hash == hash && entry->size == size && memcmp(entry->key, key, size) == 0) {
            return t->slots[slot];
        }
        hx_spend(h, 1);
    }
    t->entries = hx_grow(h, t->entries, t->count, t->count + 1, &t->capacity, sizeof *t->entries);
    t->entries[t->count] = (hx_entry){
        .key = memcpy(hx_take(h, (int64_t)size, 1), key, size),
        .size = (uint32_t)size,
        .hash = hash,
    };
    t->slots[slot] = (int32_t)t->count;
    return (int32_t)t->count++;
}

static int compare_bytes(const void *a, const void *b, void *size) {
    return memcmp(a, b, *(const size_t *)size);
}

int64_t hx_make_set(hx_heap *h, void *items, int64_t count, size_t size) {
    if (count < 2) {
        return count;
    }
    hx_spend(h, 4 * count);
    qsort_r(items, (size_t)count, size, compare_bytes, &size);
    char *last = items;
    for (const char *item = last + size; item < (char *)items + (size_t)count * size;
         item += size) {
        if (memcmp(last, item, size) != 0) {
            last += size;
            memmove(last, item, size);
        }
    }
    return (last - (char *)items) / (int64_t)size + 1;
}
