// llama.cpp's chat layer, with JSON in and out. It is here because Cython cannot visit a variant.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "chat-auto-parser.h"
#include "chat-peg-parser.h"
#include "chat.h"
#include "log.h"

namespace dflash {

using json = common_json;
using Ids = std::vector<common_peg_parser_id>;

inline common_chat_templates_ptr read_template(const std::string &source, const std::string &bos,
                                               const std::string &eos) {
    common_log_set_verbosity_thold(-1);
    try {
        return common_chat_templates_init(nullptr, source, bos, eos);
    } catch (const std::exception &) {
        // That lost the message on its way out. This throws the same error with it.
        common_chat_template again(source, bos, eos);
        throw;
    }
}

// A parser that was derived from `<tool_call>\n{` would refuse `<tool_call>{`, which models write too.
inline void loosen_openers(common_peg_arena &parser) {
    auto literal = [&](size_t id) { return std::get_if<common_peg_literal_parser>(&parser.get(id)); };
    std::set<std::string> openers;
    for (size_t id = 0; id < parser.size(); id++) {
        auto *row = std::get_if<common_peg_sequence_parser>(&parser.get(id));
        if (!row || row->children.size() < 3) continue;
        auto *first = literal(row->children[0]);
        if (first && string_ends_with(first->literal, "call>\n")
            && std::holds_alternative<common_peg_space_parser>(parser.get(row->children[1]))) {
            first->literal.pop_back();
            openers.insert(first->literal);
        }
    }
    for (size_t id = 0; id < parser.size(); id++) {
        auto *scan = std::get_if<common_peg_until_parser>(&parser.get(id));
        auto *end = scan && scan->branches.size() == 1 ? literal(scan->branches[0].delimiter) : nullptr;
        for (const std::string &opener : openers) {
            if (end && end->literal == opener + "\n") {
                std::vector<std::string> words;
                for (char next : std::string("\n {[<")) words.push_back(opener + next);
                scan->matcher = common_trie(words);
                end->literal = opener;
            }
        }
    }
}

inline common_chat_params apply_template(const common_chat_templates *chat_template, const std::string &request) {
    const json given = json::parse(request);
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(given.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(given.value("tools", json()));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(given.value("choice", "none"));
    inputs.parallel_tool_calls = given.value("parallel", false);
    inputs.add_generation_prompt = given.value("answer_follows", true);
    inputs.continue_final_message = common_chat_continuation_parse(given.value("continue", json()));
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    const json variables = given.value("variables", json::object());
    inputs.enable_thinking = variables.value("enable_thinking", json()) != false;
    for (const auto &[name, value] : variables.items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    try {
        common_chat_params applied = common_chat_templates_apply(chat_template, inputs);
        loosen_openers(applied.parser);
        return applied;
    } catch (const std::invalid_argument &) {
        if (inputs.tool_choice != COMMON_CHAT_TOOL_CHOICE_NONE) throw;
        // A template may render though no parser can be derived from it.
        inputs.force_pure_content = true;
        return common_chat_templates_apply(chat_template, inputs);
    }
}

inline json node(const char *kind, const Ids &children = {}, const std::string &text = "", int least = 1,
                 int most = 1) {
    json ids = json::array();
    for (common_peg_parser_id id : children) {
        if (id != COMMON_PEG_INVALID_PARSER_ID) ids.push_back(id);
    }
    return json::array({kind, ids, text, least, most});
}

// One node of a parser, as runtime/text/syntax.py reads it.
struct Describe {
    json operator()(const common_peg_literal_parser &p) { return node("text", {}, p.literal); }
    json operator()(const common_peg_sequence_parser &p) { return node("sequence", p.children); }
    json operator()(const common_peg_choice_parser &p) { return node("choice", p.children); }
    json operator()(const common_peg_atomic_parser &p) { return node("sequence", {p.child}); }
    json operator()(const common_peg_tag_parser &p) { return node("tag", {p.child}, p.tag); }
    json operator()(const common_peg_schema_parser &p) { return node("sequence", {p.child}); }
    json operator()(const common_peg_gbnf_parser &p) { return node("gbnf", {p.child}, p.grammar); }
    json operator()(const common_peg_space_parser &) { return node("space"); }
    json operator()(const common_peg_any_parser &) { return node("chars", {}, "[\\s\\S]"); }
    json operator()(const common_peg_string_parser &p) { return node("string", {}, std::string(1, p.delimiter)); }
    json operator()(const common_peg_repetition_parser &p) {
        return node("repeat", {p.child}, "", p.min_count, p.max_count);
    }
    json operator()(const common_peg_chars_parser &p) { return node("chars", {}, p.pattern, p.min_count, p.max_count); }
    json operator()(const common_peg_rule_parser &p) {
        return node(p.trigger ? "trigger" : "rule", {p.child, p.start}, p.name);
    }
    json operator()(const common_peg_until_parser &p) {
        Ids children = {p.content};
        for (const auto &branch : p.branches) children.push_back(branch.delimiter);
        // One that includes its delimiter has only one, and another `until` as its content.
        return node(p.include ? "sequence" : "until", children);
    }
    json operator()(const common_peg_and_parser &p) { return node("peek", {p.child}); }
    // Negation and the edges of the text. Tokens are text, since the layer has no vocabulary.
    template <typename Other> json operator()(const Other &) { return node("sequence"); }
};

inline std::string describe(const common_chat_params &applied, bool with_parser) {
    json triggers = json::array(), nodes = json::array();
    for (const common_grammar_trigger &trigger : applied.grammar_triggers) {
        const bool is_word = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD;
        triggers.push_back(json::array({is_word, trigger.value}));
    }
    for (size_t id = 0; with_parser && id < applied.parser.size(); id++) {
        nodes.push_back(std::visit(Describe(), applied.parser.get(id)));
    }
    const json described = {
        {"prompt", applied.prompt.str()},
        {"generation_prompt", applied.generation_prompt},
        {"thinking_start", applied.thinking_start_tag},
        {"thinking_ends", applied.thinking_end_tags},
        {"stops", applied.additional_stops},
        {"triggers", triggers},
        {"nodes", nodes},
        {"root", applied.parser.root()},
    };
    return described.dump_safe();
}

inline std::unique_ptr<common_chat_peg_mapper> mapper_for(common_chat_format format, common_chat_msg &message) {
    if (format == COMMON_CHAT_FORMAT_PEG_GEMMA4) {
        return std::make_unique<common_chat_peg_gemma4_mapper>(message);
    }
    if (format == COMMON_CHAT_FORMAT_PEG_MINIMAX_M3) {
        return std::make_unique<common_chat_peg_minimax_m3_mapper>(message);
    }
    return std::make_unique<common_chat_peg_mapper>(message);
}

// Unlike common_chat_parse, it says where each part stands, and whether a partial text failed.
inline std::string parse_reply(const common_chat_params &applied, const std::string &text, bool complete) {
    auto flags = COMMON_PEG_PARSE_FLAG_LENIENT;
    if (complete) flags |= COMMON_PEG_PARSE_FLAG_COMPLETE;
    common_peg_parse_context context(text, flags);
    const common_peg_parse_result result = applied.parser.parse(context);
    if (result.fail()) return "null";
    json spans = json::array(), calls = json::array();
    context.ast.visit(result, [&](const common_peg_ast_node &n) {
        if (!n.tag.empty()) spans.push_back(json::array({n.tag, n.start, n.end}));
    });
    common_chat_msg message;
    mapper_for(applied.format, message)->from_ast(context.ast, result);
    for (const common_chat_tool_call &call : message.tool_calls) {
        calls.push_back(json::array({call.name, call.arguments}));
    }
    return json({{"spans", spans}, {"calls", calls}}).dump_safe();
}

}  // namespace dflash
